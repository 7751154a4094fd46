"""Every kind of input, as blocks of rows. Start at `base`; `opener` lists the kinds."""

from pca_gpu.sources.opener import as_source
from pca_gpu.sources.recognise import named_paths, with_storage_options

__all__ = ["as_source", "named_paths", "with_storage_options"]
