"""What can be counted with no GPU: a first call's kernels and their compiling, instructions, tiles, and waits.

python -m benchmarks.gpu.counts
"""

from importlib import import_module
from time import process_time

import numpy as np

from pca_gpu import PCA
from pca_gpu.backends.cuda.variants import KernelVariant
from tests.cuda.stand_in import installed
from tests.cuda.test_cuda_counts import PIECES, fill
from tests.cuda.test_cuda_eigenpairs import SOLVES, solve_counts
from tests.cuda.tools import compiled, instructions_per_cell
from tests.reference import planted

# CuPy writes its kernels only where there is a GPU. This is the form of them, and most of the time is its headers'.
ELEMENTWISE = """
extern "C" __global__ void multiply(CArray<double, 2, 1, 1> out, const CArray<double, 2, 0, 1> by, CIndexer<2, 1> at) {
  CUPY_FOR(i, at.size()) { at.set(i); out[at.get()] *= by[at.get()]; }
}
"""


def compiling_seconds(source, options):
    times = []
    for _ in range(3):
        started = process_time()
        with compiled(source, (*options, "-arch=sm_90", "--no-cache")):
            times.append(process_time() - started)
    return np.median(times)


def elementwise_seconds():
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy._core import core

    own = core._get_header_dir_path()
    folders = [own, *(f"{own}/cupy/_cccl/{part}" for part in ("libcudacxx", "thrust", "cub"))]
    folders.append(find_nvidia_header_directory("cudart"))
    source = "".join(f"#include <{header}>\n" for header in core._cupy_header_list) + ELEMENTWISE
    return compiling_seconds(source, ["--std=c++17", *(f"-I{folder}" for folder in folders)])


def first_call():
    X = planted(5_000, 768, np.arange(1, 769) ** -0.2, "f4")
    with installed(float64_slowdown=2) as machine:
        PCA(50).fit_transform(import_module("cupy").asarray(X))
    seconds = {}
    for name, *macros in machine.counts.kernels:
        if name.endswith(".cu"):
            stored, real, digits = (macro.partition("=")[2] for macro in macros)
            variant = KernelVariant(name.removesuffix(".cu"), stored, real, int(digits))
            seconds[variant] = compiling_seconds(variant.source, variant.options)
            print(f"  {name}: {seconds[variant]:.2f} s")
    n_others, each = len(machine.counts.kernels) - len(seconds), elementwise_seconds()
    print(f"  {n_others} of CuPy's, {len(machine.counts.reductions)} of them reductions: about {each:.2f} s each")
    print(f"  {len(machine.counts.kernels)} kernels: {sum(seconds.values()) + n_others * each:.2f} s")


def solves():
    for size, power in SOLVES:
        counts = solve_counts(size, power)
        print(f"  {size:,} columns, falling as rank ** -{power}: {counts.calls} calls, {counts.waits} waits")


if __name__ == "__main__":
    print("NVRTC's time for a first fit and transform, d=768, k=50")
    first_call()
    print("Instructions for each cell in rounding, in the two layouts, on an H100")
    for stored, n_digits in [("uint8", 1), ("float32", 2), ("float32", 3), ("float32", 4)]:
        counts = instructions_per_cell(KernelVariant("round_digits", stored, "float32", n_digits))
        print(f"  {stored} to {n_digits} digits:", *(f"{count:.1f}" for count in counts))
    print("Multiprocessors of an H100 that the products fill, with 2, 3 and 4 digits")
    for kind, shape in PIECES.items():
        print(f"  {kind}, {shape[0]:,} x {shape[1]:,}:", *(f"{fill(*shape, n_digits):.0%}" for n_digits in (2, 3, 4)))
    print("The solve for 50 components")
    solves()
