"""Jobs that run on each partition of an input, where it lives."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pca_gpu._util.threads import on_one_thread
from pca_gpu.core.blocks import Block
from pca_gpu.core.options import Options
from pca_gpu.sources.abilities import Partitioned, Result, StreamsResults
from pca_gpu.sources.base import Source

BlockJob = Callable[[Options, Source], Iterator[Block]]


def task_for(source: Source, job: Callable[[Options, Source], Result], options: Options) -> Callable[[Source], Result]:
    """`job` as `source` may run it: on a cluster, with one thread and no progress bar. It must pickle."""
    if isinstance(source, Partitioned):
        return partial(on_one_thread, job, replace(options, progress=False))
    return partial(job, options)


def reduced(source: Source, task: Callable[[Source], Result], merge: Callable[[Result, Result], Result]) -> Result:
    """The result of `task`, merged over the partitions if there are any."""
    return source.reduce(task, merge) if isinstance(source, Partitioned) else task(source)


def blocks_from(source: Source, job: BlockJob, options: Options, n_columns: int) -> Iterator[Block]:
    """The blocks of `n_columns` that `job` makes. From a Dask collection only these come here, not its rows."""
    if isinstance(source, StreamsResults):
        return source.map_blocks(task_for(source, partial(_listed, job), options), n_columns)
    return job(options, source)


def _listed(job: BlockJob, options: Options, source: Source) -> list[Block]:
    return list(job(options, source))
