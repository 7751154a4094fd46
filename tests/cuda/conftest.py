import pytest

from pca_gpu.backends import NoGpuError, open_backend
from tests.cuda.stand_in import installed


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """The CUDA back end: on the stand-in, and on a real GPU where there is one."""
    if request.param == "stand-in":
        with installed():
            yield open_backend("cuda")
        return
    try:
        backend = open_backend("cuda")
    except NoGpuError as error:
        pytest.skip(str(error))
    yield backend
