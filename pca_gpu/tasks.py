"""Jobs that run on each partition of an input, where it lives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pca_gpu.backends.cpu.threads import on_one_thread
from pca_gpu.options import Options
from pca_gpu.sources.base import Result, Source


def task_for(source: Source, job: Callable[[Options, Source], Result], options: Options) -> Callable[[Source], Result]:
    """`job` as `source` may run it: on a cluster, with one thread and no progress bar. It must pickle."""
    if source.partitioned:
        return partial(on_one_thread, job, replace(options, progress=False))
    return partial(job, options)
