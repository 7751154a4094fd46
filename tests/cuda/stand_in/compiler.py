"""Compiling with g++, once for each source."""

import ctypes
import hashlib
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.cuda.tools import unavailable

SHIM = Path(__file__).with_name("shim.h")
CACHE = Path(__file__).parents[3] / "build" / "stand-in"
RUNNING_PRODUCT = """
extern "C" void running(const float* left, const float* right, float* __restrict out, long m, long k, long n) {
  for (long first = 0; first < k; first += 64)
    for (long i = 0; i < m; i++)
      for (long term = first; term < k && term < first + 64; term++)
        for (long j = 0; j < n; j++) out[i * n + j] += left[i * k + term] * right[term * n + j];
}
"""


def cached_file(inputs, make):
    """The file that `make(path)` writes, made once for these inputs. No process ever sees half of it."""
    target = CACHE / hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder, "made"))
            Path(folder, "made").replace(target)
    return target


def build(code, flags):
    if not shutil.which("g++"):
        unavailable("Running the CUDA kernels on the CPU needs g++ 12 or later")
    command = ["g++", "-std=c++20", "-fno-strict-aliasing", *flags, "-include", SHIM, "-xc++", "-", "-o"]
    inputs = code, flags, SHIM.read_text(), platform.platform()
    return cached_file(inputs, lambda path: subprocess.run([*command, path], input=code, text=True, check=True))


@cache
def _running_product():
    function = ctypes.CDLL(build(RUNNING_PRODUCT, ("-O3", "-shared", "-fPIC"))).running
    function.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 3
    return function


def running_product(left, right):
    """A float32 product whose terms are added one by one, as a GPU thread adds them. The host's BLAS errs far less."""
    left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
    out = np.zeros((len(left), right.shape[1]), np.float32)
    _running_product()(left.ctypes.data, right.ctypes.data, out.ctypes.data, *left.shape, right.shape[1])
    return out
