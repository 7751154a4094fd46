"""Where a call's time goes on the GPU, by kernel, from an event on each side of every launch."""

from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import cupy
from cupy_backends.cuda.libs import cublas

from pca_gpu.backends.cuda import launches

REST = "copies, CuPy's own kernels, and waiting for the host"


def profile(call):
    """The launches and the seconds for each of our kernels, cuBLAS and cuSOLVER, the longest first."""
    spans = []

    def timed(name, launch):
        def launch_between_events(*arguments):
            start = cupy.cuda.get_current_stream().record()
            result = launch(*arguments)
            spans.append((name, start, cupy.cuda.get_current_stream().record()))
            return result

        return launch_between_events

    def product(*arguments, multiply=cublas.gemmStridedBatchedEx):
        kind = {cublas.CUBLAS_COMPUTE_32I: "int8", cublas.CUBLAS_COMPUTE_32F: "float32"}.get(arguments[-2], "float64")
        timed(f"cuBLAS, {kind}", multiply)(*arguments)

    def kernel(name, *types, find=launches._kernel, **named):
        return timed(f"{name}.cu", find(name, *types, **named))

    with ExitStack() as patches:
        patches.enter_context(patch.object(launches, "_kernel", kernel))
        patches.enter_context(patch.object(cublas, "gemmStridedBatchedEx", product))
        patches.enter_context(patch.object(cupy.linalg, "eigh", timed("cuSOLVER", cupy.linalg.eigh)))
        timed(REST, call)()
    cupy.cuda.Device().synchronize()

    counts, seconds = Counter(name for name, _, _ in spans[:-1]), Counter()
    for name, start, end in spans:
        seconds[name] += cupy.cuda.get_elapsed_time(start, end) / 1e3
    seconds[REST] -= seconds.total() - seconds[REST]
    return [(name, counts[name], total) for name, total in seconds.most_common()]
