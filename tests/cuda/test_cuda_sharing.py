"""A card that PyTorch, RMM or another process also uses. The libraries are played by the few names that we call."""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA
from tests.cuda.stand_in import installed
from tests.cuda.stand_in.machine import Taken
from tests.reference import assert_exact, planted

CARD = 2**27
SLIVER = 2**18  # less than the moments of X
X = planted(6_000, 260, 0.8, "f4")


@pytest.fixture
def machine():
    with installed(memory=CARD) as machine:
        yield machine


def fit(**params):
    return PCA(5, device="cuda", svd_solver="covariance_eigh", **params).fit(X)


def play_torch(monkeypatch, in_tensors, idle):
    held = {"tensors": Taken(in_tensors), "idle": Taken(idle)}
    torch = ModuleType("torch")
    torch.Tensor = type("Tensor", (), {})  # SciPy looks for it
    torch.cuda = SimpleNamespace(
        is_initialized=lambda: True,
        memory_allocated=lambda device: in_tensors,
        memory_reserved=lambda device: sum(part.size for part in held.values()),
        empty_cache=lambda: held.pop("idle", None),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return held


class RmmPool:
    def __init__(self, monkeypatch, size):
        self.taken, self.used, self.n_requests = Taken(size), 0, 0
        rmm = SimpleNamespace(mr=SimpleNamespace(get_current_device_resource=lambda: self))
        monkeypatch.setitem(sys.modules, "rmm", rmm)
        monkeypatch.setitem(sys.modules, "rmm.allocators.cupy", SimpleNamespace(rmm_cupy_allocator=self.allocate))

    def pool_size(self):
        return self.taken.size

    def allocate(self, size):
        if self.used + size > self.pool_size():
            raise MemoryError("std::bad_alloc: out_of_memory")
        self.used += size
        self.n_requests += 1
        return type("Buffer", (), {"__del__": lambda _: setattr(self, "used", self.used - size)})()


@pytest.mark.parametrize("free", [SLIVER, CARD // 32])
def test_a_fit_takes_over_the_idle_cache_of_torch(machine, monkeypatch, free):
    play_torch(monkeypatch, CARD // 4, 3 * CARD // 4 - free)
    assert_exact(fit(), X)


def test_the_cache_of_torch_is_left_alone_where_there_is_room(machine, monkeypatch):
    held = play_torch(monkeypatch, CARD // 4, CARD // 3)
    fit()
    assert "idle" in held


def in_batches(rows):
    pca = PCA(5, device="cuda")
    for start in range(0, len(rows), 1_000):
        pca.partial_fit(rows[start : start + 1_000])
    return pca, pca.components_


def on_gpu():
    return import_module("cupy").asarray(X)


# Each returns what a caller would keep.
JOBS = {
    "fit": fit,
    "transform": lambda: (pca := fit(), pca.transform(X)),
    "fit_transform": lambda: (pca := PCA(5, device="cuda"), pca.fit_transform(X)),
    "on the GPU": lambda: (rows := on_gpu(), pca := PCA(5), pca.fit_transform(rows)),
    "Krylov": lambda: PCA(5, device="cuda", svd_solver="arpack").fit(X),
    "wide": lambda: PCA(5, device="cuda").fit(X.T),
    "batches": lambda: (rows := on_gpu(), in_batches(rows)),
}


def test_torch_can_have_the_working_memory_afterwards(machine, monkeypatch):
    play_torch(monkeypatch, 0, 0)
    pca = fit()
    pca.transform(X)
    assert machine.usage["peak"] > CARD // 16
    assert machine.usage["taken"] - machine.usage["now"] <= CARD // 256


@pytest.mark.parametrize("job", JOBS)
def test_no_result_keeps_working_memory_from_going_back(machine, monkeypatch, job):
    play_torch(monkeypatch, 0, 0)
    _kept = JOBS[job]()
    assert machine.usage["peak"] > CARD // 16
    assert machine.usage["taken"] <= machine.usage["now"] * 17 // 16 + CARD // 256  # sizes are rounded up


@pytest.mark.parametrize("job", JOBS)
def test_a_replaced_allocator_gets_everything_back(machine, job):
    import_module("cupy").cuda.set_allocator(None)
    JOBS[job]()
    assert machine.usage["taken"] == 0


@pytest.mark.parametrize("params", [{}, {"svd_solver": "arpack"}, {"clip": 3}], ids=str)
def test_idle_blocks_count_towards_memory_limit(machine, params):
    limit = 2**24
    PCA(5, device="cuda", memory_limit=limit, **params).fit_transform(np.tile(X, (4, 1)))
    assert machine.usage["peak taken"] <= limit


@pytest.mark.parametrize("replaces_allocator", [True, False])
def test_a_fit_draws_on_an_rmm_pool_that_holds_the_card(machine, monkeypatch, replaces_allocator):
    rmm = RmmPool(monkeypatch, CARD - SLIVER)
    if replaces_allocator:
        import_module("cupy").cuda.set_allocator(rmm.allocate)
    pca = fit()
    assert_exact(pca, X)
    assert 0 < machine.usage["now"] <= rmm.used < 1.07 * machine.usage["now"]  # sizes are rounded up
    del pca
    assert rmm.used == 0


def test_a_replaced_allocator_is_asked_seldom_and_stays_in_place(machine):
    cuda, sizes = import_module("cupy").cuda, []

    def allocate(size):
        sizes.append(size)
        return Taken(size)

    cuda.set_allocator(allocate)
    PCA(5, device="cuda").fit(iter([X] * 12))
    assert len(sizes) < machine.counts["allocations"] / 4
    assert cuda.get_allocator() is allocate


def test_the_cpu_solves_where_rmm_has_no_room(machine, monkeypatch):
    def eigh(_):
        raise MemoryError("std::bad_alloc: out_of_memory")

    monkeypatch.setattr("cupy.linalg.eigh", eigh)
    assert_exact(PCA(100, device="cuda").fit(planted(2_000, 150)), planted(2_000, 150))


def starve_cublas(monkeypatch, is_starved):
    cublas = import_module("cupy_backends.cuda.libs.cublas")

    def multiply(*arguments, real=cublas.gemmStridedBatchedEx):
        if is_starved():
            raise cublas.CUBLASError("CUBLAS_STATUS_ALLOC_FAILED")
        real(*arguments)

    monkeypatch.setattr(cublas, "gemmStridedBatchedEx", multiply)


def test_cublas_gets_the_idle_blocks_of_the_pool(machine, monkeypatch):
    import_module("cupy").empty(CARD * 7 // 8, "u1")
    starve_cublas(monkeypatch, lambda: machine.usage["taken"] > CARD // 2)
    assert fit().plan_.precision.digits


@pytest.mark.parametrize("fits_before", [0, 1])
def test_a_passing_shortage_in_cublas_is_forgotten(machine, monkeypatch, fits_before):
    for _ in range(fits_before):
        fit()
    with monkeypatch.context() as patch:
        starve_cublas(patch, lambda: True)
        with pytest.raises(MemoryError, match="ran out of memory"):
            fit()
    assert fit().plan_.precision.digits


def test_a_real_shortage_names_who_holds_the_memory(machine, monkeypatch):
    play_torch(monkeypatch, 100_000_000, 0)
    other_process = Taken(CARD - 100_000_000 - SLIVER)
    with pytest.raises(MemoryError, match=r"100 MB is held by PyTorch, 34(\.0)? MB .* other processes") as caught:
        fit()
    assert "aise memory_limit" not in str(caught.value)
    del other_process
    with pytest.raises(MemoryError, match="aise memory_limit"):
        fit(memory_limit=SLIVER)


class DataFrame:
    """cuDF's, around one of pandas in which NaN stands for null."""

    __module__ = "cudf.core.dataframe"

    def __init__(self, frame):
        self._frame = frame
        self.dtypes, self.shape = frame.dtypes, frame.shape

    columns = property(lambda self: self._frame.columns)

    def __arrow_c_stream__(self, requested_schema=None):
        raise AssertionError("The frame was copied to the host")

    @property
    def iloc(self):
        return type("Indexer", (), {"__getitem__": lambda _, key: DataFrame(self._frame.iloc[key])})()

    def __getitem__(self, name):
        return SimpleNamespace(null_count=int(self._frame[name].isna().sum()))

    def astype(self, dtype):
        return DataFrame(self._frame.astype(dtype))

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        if na_value is None and self._frame.isna().any(axis=None):
            raise ValueError("Column must have no nulls.")
        return import_module("cupy").asarray(np.asfortranarray(self._frame.to_numpy(dtype)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed")


@pytest.fixture
def frame():
    return pd.DataFrame(X[:500, :4], columns=list("abcd")).assign(e=np.arange(500) % 7)


def test_a_cudf_frame_keeps_its_names_and_stays_on_the_gpu(machine, frame):
    pca = PCA(3)
    scores = pca.fit_transform(DataFrame(frame))
    assert pca.plan_.device == "cuda:0"
    assert list(pca.feature_names_in_) == list("abcde")
    assert_allclose(scores.get(), assert_exact(pca, frame.to_numpy()).rows @ pca.components_.T, atol=1e-12)
    with pytest.raises(ValueError, match="same order"):
        pca.transform(DataFrame(frame[list("edcba")]))


def test_the_nulls_of_a_cudf_frame_are_gaps(machine, frame):
    frame["e"] = frame["e"].astype("Int16").mask(frame.index == 7)
    with pytest.raises(ValueError, match="row 7, column 'e'"):
        PCA(3).fit(DataFrame(frame))
    assert_exact(PCA(3, missing="drop").fit(DataFrame(frame)), frame.dropna().to_numpy("f4"))


def test_text_in_a_cudf_frame_is_named(machine, frame):
    with pytest.raises(ValueError, match="'label'"):
        PCA(3).fit(DataFrame(frame.assign(label="x")))
