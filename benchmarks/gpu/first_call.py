"""The time of a process's first fit and transform on the GPU: on a new install, and with the kernels cached on disk.

python -m benchmarks.gpu.first_call [ROWS]
"""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

ON_STAND_IN = "tests.cuda.stand_in" in sys.modules


def time_this_process(n_rows):
    X = np.random.default_rng(0).standard_normal((n_rows, 768), np.float32)
    X *= np.arange(1, 769, dtype=np.float32) ** -0.5
    from pca_gpu import PCA

    times = [perf_counter()]
    import cupy

    times.append(perf_counter())
    X = cupy.asarray(X)
    cupy.cuda.Device().synchronize()
    times.append(perf_counter())
    for _ in range(2):
        PCA(50).fit_transform(X)
        times.append(perf_counter())
    steps = ("importing CuPy", "starting CUDA and uploading", "first call", "second call")
    print(", ".join(f"{step} {seconds:.3f} s" for step, seconds in zip(steps, np.diff(times), strict=True)))


def main(n_rows="200000"):
    runner = ["tests.cuda.stand_in"] if ON_STAND_IN else []
    command = [sys.executable, "-m", *runner, "benchmarks.gpu.first_call", n_rows, "here"]
    with TemporaryDirectory() as folder:
        caches = {"CUPY_CACHE_DIR": f"{folder}/cupy", "CUDA_CACHE_PATH": f"{folder}/driver"}
        for state in ("a new install", "a later process"):
            print(f"{int(n_rows):,} x 768, k=50, {state}:", end=" ", flush=True)
            subprocess.run(command, env=os.environ | caches, check=True)
        print(sum(name.endswith(".cubin") for *_, names in os.walk(f"{folder}/cupy") for name in names), "kernels")


if __name__ == "__main__":
    if sys.argv[2:] == ["here"]:
        time_this_process(int(sys.argv[1]))
    else:
        main(*sys.argv[1:])
