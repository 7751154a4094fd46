from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pca_gpu import PCA
from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.sources import as_source
from pca_gpu.sources.memory import sliced
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, planted

X = planted(600, 12, dtype="f4", offset=3)


class Exporter:
    """An array that offers nothing but DLPack."""

    def __init__(self, array, device=None):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device or self.array.__dlpack_device__()


class Standard(Exporter):
    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Standard)


class Recorded:
    """An array that can only be sliced."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.largest = array, array.shape, array.dtype, 0

    def __getitem__(self, key):
        self.largest = max(self.largest, self.array[key].size)
        return self.array[key].copy()

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("The array was loaded whole")


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(sliced, "BLOCK_BYTES", 5000)


def test_dlpack_on_the_host_is_shared_and_answered_in_kind():
    assert np.shares_memory(next(as_source(Exporter(X)).blocks(1000)).values, X)
    pca = PCA(4).fit(Exporter(X))
    assert_exact(pca, X)
    assert_array_equal(pca.transform(Exporter(X)), pca.transform(X))
    assert_array_equal(pca.transform(Standard(X)).array, pca.transform(X))


def test_dlpack_on_a_gpu_stays_there():
    with installed() as machine:
        pca = PCA(4)
        scores = pca.fit_transform(Standard(X.copy(), device=(2, 0))).array
        assert pca.plan_.device == "cuda:0" and machine.counts["bytes down"] < X.nbytes / 2
        assert np.allclose(scores.get(), (X - pca.mean_) @ pca.components_.T, atol=1e-5)
    assert_exact(pca, X)


def test_another_device_is_refused():
    with pytest.raises(ValueError, match="neither the host nor an NVIDIA GPU"):
        PCA().fit(Exporter(X, device=(8, 0)))


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_real_gpu_arrays_are_read_in_place(protocol):
    try:
        owner = open_backend("cuda").xp.asarray(X)
    except NoGpuError as error:
        pytest.skip(str(error))
    interface = SimpleNamespace(__cuda_array_interface__=owner.__cuda_array_interface__)
    array = Exporter(owner) if protocol == "dlpack" else interface
    assert next(as_source(array).blocks(1000)).values.data.ptr == owner.data.ptr
    pca = PCA(4).fit(array)
    assert_exact(pca, X)
    assert_array_equal(pca.transform(array).get(), pca.transform(owner).get())


def test_numpy_bfloat16():
    narrow = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    pca = PCA(4)
    assert pca.fit_transform(narrow).dtype == np.float32
    assert_exact(pca, narrow.astype("f4"))


@pytest.mark.parametrize(("shape", "solver"), [((600, 12), "covariance"), ((30, 900), "gram")])
def test_what_slices_is_streamed(shape, solver):
    values = planted(*shape)
    array, pca = Recorded(values), PCA(4)
    scores = pca.fit_transform(array)
    assert pca.plan_.solver == solver and 0 < array.largest < values.size / 5
    assert_exact(pca, values)
    assert np.allclose(scores, pca.transform(values))


def test_a_stack_of_images_is_refused_unread():
    array = Recorded(np.zeros((5, 4, 3)))
    with pytest.raises(ValueError, match="reshape"):
        PCA().fit(array)
    assert array.largest == 0


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_open_datasets_stream_in_whole_chunks(tmp_path, library):
    module, path = pytest.importorskip(library), tmp_path / "data"
    if library == "h5py":
        array = module.File(path, "w").create_dataset("x", data=X, chunks=(40, 6))
    else:
        array = module.create_array(path, data=X, chunks=(40, 6))
    assert {block.start % 40 for block in as_source(array).blocks(1000)} == {0}
    assert len(next(as_source(array).blocks(1000))) < len(X) / 5
    assert as_source(array).origin.paths == (path,)
    assert_exact(PCA(4).fit(array), X)
