"""What the CUDA back end asks of the machine: launches, waits, bytes and memory, as the stand-in counts them."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pca_gpu import PCA
from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.core.arrays import Block, to_host
from pca_gpu.core.maps import Affine
from pca_gpu.core.precision import Precision
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, planted

LIMIT = 2**22
TRANSFER_BYTES = LIMIT // 32


def rows(n_pieces, n_columns):
    return np.random.default_rng(0).random((n_pieces * TRANSFER_BYTES // 4 // n_columns, n_columns), np.float32)


def identity(n_columns, n_results):
    return Affine(np.zeros(n_columns, "f4"), np.eye(n_columns, n_results, dtype="f4"), np.zeros(n_results, "f4"))


def cost_per_piece(work, n_columns):
    """What each piece adds to the counts, once the rings are full."""
    counts = []
    for n_pieces in (4, 8):
        with installed() as machine:
            work(open_backend("cuda", LIMIT), rows(n_pieces, n_columns))
            counts.append(machine.counts)
    added = Counter(counts[1]) - Counter(counts[0])
    return {name: count / 4 for name, count in added.items() if name not in ("device bytes", "float32", "float64")}


@pytest.mark.parametrize(("n_columns", "launches", "allocations"), [(16, 3, 1), (128, 3, 1), (256, 6, 3)])
def test_a_fit_uploads_each_byte_once_and_never_waits_for_the_arithmetic(n_columns, launches, allocations):
    assert cost_per_piece(lambda gpu, X: gpu.moments([Block(X)], Precision.FLOAT32), n_columns) == {
        "copies": 1,
        "bytes up": TRANSFER_BYTES,
        "event waits": 1,  # for the copy made three pieces ago
        "launches": launches,
        "allocations": allocations,
    }


@pytest.mark.parametrize(("n_columns", "n_results", "launches"), [(16, 4, 1), (256, 128, 3)])
def test_a_transform_moves_each_byte_once(n_columns, n_results, launches):
    def transform(gpu, X):
        gpu.project(X, identity(n_columns, n_results), np.empty((len(X), n_results), "f4"))

    cost = cost_per_piece(transform, n_columns)
    assert (cost["bytes up"], cost["bytes down"]) == (TRANSFER_BYTES, TRANSFER_BYTES * n_results / n_columns)
    assert cost["launches"] == launches
    assert "synchronisations" not in cost


def test_more_blocks_bring_no_more_synchronisation():
    assert "synchronisations" not in cost_per_piece(
        lambda gpu, X: gpu.moments(Block(X).pieces(500), Precision.FLOAT32), 16
    )


def test_narrow_data_on_the_device_is_read_in_place():
    with installed() as machine:
        gpu = open_backend("cuda")
        X = gpu.put(rows(64, 32))[::2, 1:]
        machine.counts.clear()
        machine.usage["peak"] = before = machine.usage["now"]
        gpu.moments([Block(X)], Precision.FLOAT32)
        assert machine.counts["launches"] == 6  # the shift, the read, two sums, the mirror, and the centring
        assert machine.counts["bytes up"] + machine.counts["bytes down"] < 100 * X.shape[1]  # a few vectors
        assert machine.usage["peak"] - before < X.nbytes / 20


def test_a_block_on_the_device_costs_few_small_operations():
    with installed() as machine:
        gpu, counts = open_backend("cuda"), []
        for n_blocks in (1, 2):
            blocks = [Block(gpu.put(rows(1, 16)))] * n_blocks
            machine.counts.clear()
            gpu.moments(blocks, Precision.FLOAT32)
            counts.append(Counter(machine.counts))
    cost = counts[1] - counts[0]
    assert (cost["launches"], cost["array operations"], cost["synchronisations"]) == (4, 3, 0)  # a fill, two copies


def test_a_model_is_uploaded_once_and_leaves_the_gpu_with_its_owner():
    with installed() as machine:
        X, affine = open_backend("cuda").put(rows(1, 16)), identity(16, 4)
        out = open_backend("cuda").xp.empty((len(X), 4), "f4")
        before = machine.usage["now"]
        for _ in range(2):
            machine.counts.clear()
            open_backend("cuda").project(X, affine, out)
        assert machine.counts["bytes up"] == 0
        del affine
        assert machine.usage["now"] == before


@pytest.mark.parametrize(("smallest", "n_vectors"), [(1, 5), (1e-300, 200)], ids=["gentle", "steep"])
def test_the_wanted_eigenvectors_stay_on_the_device(smallest, n_vectors):
    known = np.geomspace(2, smallest, 200)
    with installed() as machine:
        values, vectors = open_backend("cuda").leading_eigh(np.diag(known), lambda _: 5)
        assert machine.counts["bytes down"] <= 8 * 200 * 6  # the values, and the vectors that check them
        vectors = to_host(vectors)
    assert_allclose(values, known, atol=1e-15)
    assert len(vectors) == n_vectors
    assert_allclose(np.abs(vectors[:5]), np.eye(5, 200), atol=1e-15)


def test_sparse_rows_cross_the_bus_as_they_are_stored():
    X = sparse.random_array((3000, 200), density=0.01, format="csr", dtype="f4", rng=np.random.default_rng(0))
    with installed() as machine:
        open_backend("cuda").moments([Block(X)], Precision.FLOAT32)
        assert machine.counts["bytes up"] < 8 * (X.nnz + 3000) + 4000 + 4 * 8 * 200  # and the centring


@pytest.mark.parametrize("n_columns", [16, 128, 200])
@pytest.mark.parametrize("capped_by", ["the card", "memory_limit"])
def test_data_larger_than_memory(n_columns, capped_by):
    X = rows(40, n_columns)
    out = np.empty_like(X)
    assert X.nbytes > LIMIT
    with installed(**{"memory": LIMIT} if capped_by == "the card" else {}) as machine:
        gpu = open_backend("cuda", None if capped_by == "the card" else LIMIT)
        assert_allclose(gpu.moments([Block(X)], Precision.FLOAT32).covariance().get(), np.cov(X.T), rtol=0, atol=1e-7)
        assert gpu.project(X, identity(n_columns, n_columns), out)
        assert np.array_equal(out, X)
        assert machine.usage["peak"] <= LIMIT
        assert machine.usage["now"] == 0


def test_pieces_shrink_when_memory_is_taken_by_someone_else():
    X, out = rows(16, 80), np.empty((16 * TRANSFER_BYTES // 320, 80), "f4")
    with installed() as machine:
        gpu = open_backend("cuda")
        assert gpu.memory > X.nbytes
        machine.memory = X.nbytes // 3
        assert_allclose(gpu.moments([Block(X)], Precision.FLOAT64).covariance().get(), np.cov(X.T), rtol=0, atol=1e-14)
        assert gpu.project(X, identity(80, 80), out)
        assert np.array_equal(out, X)


def test_later_calls_reuse_the_pinned_buffers_from_any_thread():
    with installed() as machine:
        for _ in range(6):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(open_backend("cuda").moments, [Block(rows(1, 8))], Precision.FLOAT32).result()
        assert machine.counts["pinned allocations"] == 3


def test_too_little_memory_gives_a_clear_error_and_no_lasting_harm():
    with installed(memory=2**18):
        gpu = open_backend("cuda")
        with pytest.raises(MemoryError, match=r'cuda:0 ran out of memory.*device="cpu"'):
            gpu.moments([Block(rows(1, 512))], Precision.FLOAT64)
        assert gpu.moments([Block(rows(1, 8))], Precision.FLOAT64).n_rows == 4096


def test_the_cpu_solves_where_the_gpu_has_no_room():
    with installed() as machine:
        gpu = open_backend("cuda")
        matrix = gpu.put(np.diag(np.arange(200.0)))
        machine.memory = matrix.nbytes
        assert_allclose(gpu.leading_eigh(matrix, None)[0], np.arange(200)[::-1])


@pytest.mark.parametrize(("shape", "solver"), [((60, 3_000), "auto"), ((1_500, 150), "arpack")])
def test_solvers_are_kept_off_tf32(monkeypatch, shape, solver):
    X = planted(*shape, dtype="f4")
    monkeypatch.setenv("CUPY_TF32", "1")
    with installed():
        pca = PCA(4, svd_solver=solver, matmul_precision="float32", device="cuda").fit(X)
        assert_exact(pca, X)


def test_the_cpu_solves_where_cusolver_raises(monkeypatch):
    with installed():
        from cupy_backends.cuda.libs import cusolver

        monkeypatch.setattr("cupy.linalg.eigh", Mock(side_effect=cusolver.CUSOLVERError("INTERNAL_ERROR")))
        with pytest.warns(RuntimeWarning, match="cuSOLVER failed"):
            assert_allclose(open_backend("cuda").leading_eigh(np.diag(np.arange(200.0)), None)[0], np.arange(200)[::-1])


def test_a_stream_chosen_with_use_stays_current(gpu):
    X, cuda = rows(32, 16), gpu.xp.cuda
    outer, chosen = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
    chosen.use()
    try:
        assert_allclose(gpu.moments([Block(X)], Precision.FLOAT64).covariance().get(), np.cov(X.T), rtol=0, atol=1e-14)
        assert_exact(PCA(3, device=gpu.name).fit(X[:2000].reshape(200, 160)), X[:2000].reshape(200, 160))
        assert cuda.get_current_stream().ptr == chosen.ptr
    finally:
        outer.use()


def test_a_second_gpu():
    with installed(n_gpus=2):
        first, second = open_backend("cuda"), open_backend("cuda:1")
        assert second.moments([Block(rows(1, 200))], Precision.FLOAT32).spread.device.id == 1
        assert open_backend("cuda").name == "cuda:0"
        with pytest.raises(ValueError, match="Pass device='cuda:0'"):
            second.project(first.put(rows(1, 8)), identity(8, 1), np.empty((4096, 1), "f4"))
        with pytest.raises(NoGpuError, match="Choose from 'cuda:0', 'cuda:1'"):
            open_backend("cuda:2")


@pytest.mark.parametrize("solver", ["auto", "full"])
def test_batches_on_a_gpu_that_is_not_the_current_one(solver):
    X = planted(400, 12)
    with installed(n_gpus=2):
        pca = PCA(3, svd_solver=solver, device="cuda:1")
        for batch in np.split(X, 2):
            pca.partial_fit(batch)
        assert_exact(pca, X)
