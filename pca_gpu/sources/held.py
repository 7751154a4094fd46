"""The former name of `row_store`, until its importers have moved."""

from pca_gpu.sources.row_store import HeldRows, HeldSource

__all__ = ["HeldRows", "HeldSource"]
