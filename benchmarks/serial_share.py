"""How much of a large job in memory could not use more cores: ``python -m benchmarks.serial_share``.

Each job runs on one thread, so that its time is all of its work. Time outside the team's passes counts as serial, apart
from the eigensolver, which LAPACK threads itself. Time inside them but outside the compiled kernels counts as holding
the GIL, though NumPy releases that for its larger operations. So both shares are upper bounds.
"""

import sys
from collections import Counter
from time import perf_counter

from threadpoolctl import threadpool_limits

from benchmarks import data
from pca_gpu import PCA, warm_up
from pca_gpu.backends.cpu import CpuBackend

SHAPES = [(16_000_000, 16, 4), (4_000_000, 64, 10), (1_000_000, 256, 32), (340_000, 768, 64), (2_400, 100_000, 10)]
SECONDS = Counter()


def time_calls(owner, name, kind):
    """From now on, add the time of each call of `owner.name` to `SECONDS[kind]`."""
    function = getattr(owner, name)

    def timed(*arguments, **named):
        start = perf_counter()
        try:
            return function(*arguments, **named)
        finally:
            SECONDS[kind] += perf_counter() - start

    setattr(owner, name, timed)


def time_the_parts():
    time_calls(CpuBackend, "fold", "passes")
    time_calls(CpuBackend, "few_eigenpairs", "eigensolver")
    time_calls(CpuBackend, "leading_eigh", "eigensolver")
    for module in [module for name, module in sys.modules.items() if name.startswith("pca_gpu.kernels.")]:
        for name, member in list(vars(module).items()):
            if getattr(member, "__qualname__", "").startswith("rows_kernel."):
                time_calls(module, name, "kernels")


def measured(job):
    """The time of a job, and its shares that are serial, hold the GIL, and go to the eigensolver."""
    SECONDS.clear()
    start = perf_counter()
    _result = job()  # which is freed only after the clock is read
    total = perf_counter() - start
    serial = total - SECONDS["passes"] - SECONDS["eigensolver"]
    return total, serial / total, (SECONDS["passes"] - SECONDS["kernels"]) / total, SECONDS["eigensolver"] / total


def main():
    warm_up()
    time_the_parts()
    print("| job | one thread | serial | holds the GIL | eigensolver |\n| --- | --- | --- | --- | --- |")
    for n, d, k in SHAPES:
        X = data.dense(n, d)
        pca = PCA(k, device="cpu")
        for method in pca.fit, pca.transform:
            with threadpool_limits(1):
                total, *shares = min(measured(lambda method=method, X=X: method(X)) for _ in range(3))
            cells = [f"{method.__name__} {n:,} x {d:,}, k={k}", f"{total * 1e3:.0f} ms", *(f"{s:.1%}" for s in shares)]
            print("|", " | ".join(cells), "|", flush=True)
        del X


if __name__ == "__main__":
    main()
