import pytest

from pca_gpu.backends import open_backend


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(device):
    return device


@pytest.fixture
def gpu(device):
    """The CUDA back end: on the stand-in, and on a real GPU where there is one."""
    return open_backend(device)
