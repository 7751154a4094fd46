"""Whatever keeps a GPU from being used is a `NoGpuError` that names it, so that device="auto" takes the CPU."""

import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest

from pca_gpu import PCA
from pca_gpu.backends import NoGpuError, open_backend
from tests.cuda.stand_in import installed
from tests.cuda.stand_in.libraries import CUDARuntimeError
from tests.cuda.tools import unavailable

NVRTC = "cupy_backends.cuda.libs.nvrtc"
FAULTS = {
    "cannot load": (NVRTC, "getVersion", Mock(side_effect=OSError())),
    "headers": ("cuda.pathfinder", "find_nvidia_header_directory", lambda name: None),
    "too old.*cuda12": (NVRTC, "getSupportedArchs", lambda: (100, 120)),
    "forked": ("cupy.cuda.runtime", "getDevice", Mock(side_effect=CUDARuntimeError("cudaErrorInitializationError"))),
}


@pytest.mark.parametrize("advice", FAULTS)
def test_a_gpu_that_cannot_be_used(monkeypatch, advice):
    monkeypatch.setattr("pca_gpu.planning.devices.GPU_WORTH_SECONDS", 0)
    with installed():
        module, name, fault = FAULTS[advice]
        monkeypatch.setattr(sys.modules[module], name, fault)
        with pytest.raises(NoGpuError, match=advice):
            open_backend("cuda")
        assert PCA(2).fit(np.eye(5)).plan_.device == "cpu"


def test_a_gpu_too_full_for_a_context(monkeypatch):
    with installed():
        monkeypatch.setattr("cupy.cuda.runtime.memGetInfo", Mock(side_effect=CUDARuntimeError("out of memory")))
        with pytest.raises(NoGpuError, match="filled"):
            _ = open_backend("cuda").memory


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("nvidia.driver_version = lambda: None", "No NVIDIA driver"),
        ("cupy.cuda.runtime.getDeviceCount = lambda: 1", "cannot load cuBLAS"),
    ],
)
def test_the_real_cupy_with_no_driver_or_no_libraries(monkeypatch, fault, advice):
    if not find_spec("cupy"):
        unavailable("Needs CuPy")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = f"""
import cupy
from cuda import pathfinder
from pca_gpu.backends import NoGpuError, cuda, nvidia
def not_found(name):
    raise pathfinder.DynamicLibNotFoundError(name)
pathfinder.load_nvidia_dynamic_lib = not_found
{fault}
try:
    cuda.open_cuda(None, None)
except NoGpuError as error:
    print(error)
"""
    assert advice in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout


@pytest.mark.parametrize(("driver", "advice"), [(None, "install its driver"), ("13.0", "CUDA_VISIBLE_DEVICES")])
def test_no_gpu(monkeypatch, driver, advice):
    monkeypatch.setattr("pca_gpu.backends.nvidia.driver_version", lambda: driver)
    with installed(n_gpus=0), pytest.raises(NoGpuError, match=advice):
        open_backend("cuda")


def test_cupy_without_its_libraries(monkeypatch):
    with installed():
        monkeypatch.delattr("cupy_backends.cuda.libs.cublas")
        del sys.modules["cupy_backends.cuda.libs.cublas"]
        with pytest.raises(NoGpuError, match=r"cannot load cuBLAS.*pip install"):
            open_backend("cuda")


def test_a_driver_but_no_cupy(monkeypatch):
    monkeypatch.setattr("pca_gpu.backends.nvidia.driver_version", lambda: "13.0")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(NoGpuError, match=r"pip install .*cuda13"):
        open_backend("cuda")


def test_with_no_driver_cupy_is_not_even_imported():
    program = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pca_gpu.backends import NoGpuError, cuda, nvidia
nvidia.driver_version = lambda: None
try:
    cuda.open_cuda(None, None)
except NoGpuError:
    print("cupy" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
