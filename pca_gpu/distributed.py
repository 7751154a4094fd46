"""Reading files on the workers of a Dask cluster. Dask arrays and frames need none of this: pass them to `fit`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Source


@contextmanager
def on_cluster(source: Any, address: Any) -> Iterator[Source]:
    """An input for `PCA` whose files are read by a running cluster, one task for each file.

    Parameters
    ----------
    source : path, glob, folder, list of these, or what `read` returns for them
        This machine and every worker must see the files at the same paths.
    address : str or cluster
        The scheduler, as in "tcp://10.0.0.1:8786". The cluster is left running.

    Yields
    ------
    Source
        The input, which can be used until the ``with`` block ends.

    Examples
    --------
    >>> from pca_gpu import PCA
    >>> from pca_gpu.distributed import on_cluster
    >>> with on_cluster("shards/*.parquet", "tcp://127.0.0.1:8786") as files:  # doctest: +SKIP
    ...     pca = PCA(50).fit(files)
    """
    source = as_source(source)
    if not source.origin.paths:
        raise ValueError("on_cluster takes files. For data in memory, make a Dask array and pass it to fit.")
    if not address:  # Dask would start a cluster of its own
        raise ValueError("The scheduler's address is empty. Pass one such as 'tcp://10.0.0.1:8786'.")
    distributed = require("distributed", "dask")
    from pca_gpu.sources.engines.dask import ClusterFiles

    try:
        client = distributed.Client(address, set_as_default=False)
    except OSError as error:
        raise ConnectionError(
            f"No Dask scheduler answered at {address}. Check the address, and that it runs."
        ) from error
    with client:
        if not client.nthreads():
            warnings.warn("The cluster has no workers yet. The work starts when one joins.", stacklevel=3)
        yield ClusterFiles(source, client.get)
