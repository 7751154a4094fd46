import tracemalloc
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA
from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.core.arrays import on_device
from pca_gpu.sources import as_source
from pca_gpu.sources.memory import sliced
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, assert_same_model, planted

torch = pytest.importorskip("torch")
X = planted(600, 12, dtype="f4", offset=3)
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
LAYOUTS = {
    "column-major": lambda tensor: tensor.T.contiguous().T,
    "strided": lambda tensor: tensor.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
    "parameter": torch.nn.Parameter,
    "in a graph": lambda tensor: tensor.clone().requires_grad_() * 1,
    "negated view": lambda tensor: torch.complex(tensor, -tensor).conj().imag,
    "csr": lambda tensor: tensor.to_sparse_csr(),
    "coo": lambda tensor: tensor.to_sparse_coo(),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


def values_of(tensor):
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).cpu().numpy()


def assert_scores(pca, scores, values):
    assert isinstance(scores, torch.Tensor) and not scores.requires_grad
    assert values_of(scores).dtype == values.dtype
    assert_allclose(values_of(scores), (values - pca.mean_) @ pca.components_.T, atol=2e-5)


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(sliced, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(sliced, "LARGEST_BLOCK_BYTES", 5000)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float_type(device, short_slices, dtype):
    tensor = torch.from_numpy(X).to(dtype)
    pca = PCA(4, device=device)
    scores = pca.fit_transform(tensor)
    assert_exact(pca, values_of(tensor))
    assert_scores(pca, scores, values_of(tensor))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_integers_give_float64(dtype):
    tensor = torch.from_numpy(np.maximum(X - 3, 0) * 4).int().to(dtype)
    pca = PCA(4).fit(tensor)
    assert_exact(pca, tensor.numpy())
    assert pca.transform(tensor).dtype == torch.float64


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout):
    tensor = LAYOUTS[layout](torch.from_numpy(X))
    pca = PCA(4).fit(tensor)
    assert_exact(pca, X)
    assert_scores(pca, pca.transform(tensor), X)


def test_wide_bfloat16_is_read_by_columns(short_slices):
    tensor = torch.from_numpy(planted(30, 900)).bfloat16()
    pca = PCA(5).fit(tensor)
    assert pca.plan_.solver == "gram"
    assert_exact(pca, values_of(tensor))


def test_a_tensor_is_shared_and_bfloat16_is_widened_in_blocks():
    tensor = torch.zeros(2**20, 16)
    assert np.shares_memory(next(as_source(tensor).blocks(2**30)).values, tensor.numpy())
    assert max(block.values.nbytes for block in as_source(tensor.bfloat16()).blocks(2**30)) <= tensor.nbytes / 2


def test_a_list_of_bfloat16_batches_is_not_widened_all_at_once():
    batches = [torch.ones(4096, 64, dtype=torch.bfloat16)] * 100
    as_source(batches[0])  # the imports
    tracemalloc.start()
    try:
        assert as_source(batches).n_rows == 409_600
        assert tracemalloc.get_traced_memory()[1] < 4 * batches[0].nbytes
    finally:
        tracemalloc.stop()


def test_every_method_answers_with_a_tensor():
    tensor, weights = torch.from_numpy(X), torch.arange(len(X)) % 3
    pca = PCA(4, whiten=True).fit(tensor, sample_weight=weights)
    assert_exact(pca, np.repeat(X, weights, axis=0))
    for method, rows in [("transform", X), ("score_samples", X), ("inverse_transform", X[:, :4])]:
        assert_array_equal(getattr(pca, method)(torch.from_numpy(rows)).numpy(), getattr(pca, method)(rows))
    assert pca.transform(tensor[:0]).shape == (0, 4)


@pytest.mark.parametrize("params", [{}, {"whiten": True, "standardize": True}, {"center": False}], ids=str)
def test_as_linear_fills_a_torch_layer(params):
    pca, layer = PCA(5, **params).fit(X), torch.nn.Linear(12, 5)
    weight, bias = pca.as_linear()
    layer.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
    assert_allclose(layer(torch.from_numpy(X)).detach(), pca.transform(X), atol=2e-5)


def test_loaders_generators_and_partial_fit_agree(device):
    tensor, whole = torch.from_numpy(X).bfloat16(), PCA(4, device=device)
    whole.fit(values_of(tensor).astype("f8"))
    loader = torch.utils.data.DataLoader(tensor, batch_size=64, shuffle=True, generator=torch.Generator())
    stepwise = PCA(4, device=device)
    for batch in loader:
        stepwise.partial_fit(batch)
    for pca in [stepwise, PCA(4, device=device).fit(loader), PCA(4, device=device).fit(tensor.split(250))]:
        assert_same_model(pca, whole, 1e-6)
    assert_scores(whole, whole.transform(batch for batch in tensor.split(64)), values_of(tensor))


def test_what_is_not_a_matrix_says_what_to_pass():
    tensor = torch.from_numpy(X)
    pairs = torch.utils.data.TensorDataset(tensor, torch.zeros(len(X)))
    for given, advice in [
        (pairs, r"batch\[0\]"),
        (torch.utils.data.DataLoader(pairs, batch_size=8), r"batch\[0\]"),
        (torch.utils.data.Subset(tensor, range(9)), "batch_size"),
        (tensor.reshape(60, 10, 12).bfloat16(), r"reshape\(-1, 12\)"),
        (tensor.to(torch.complex64), "Complex"),
    ]:
        with pytest.raises(ValueError, match=advice):
            PCA(2).fit(given)


class OnStandIn(torch.Tensor):
    """A host tensor that says it is on the second GPU. The stand-in takes its memory for device memory."""

    device = torch.device("cuda:1")

    def __dlpack__(self, **options):
        return self.as_subclass(torch.Tensor).__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0

    def cpu(self):
        raise AssertionError("The data was copied to the host")

    numpy = cpu


@pytest.fixture
def pretence(monkeypatch):
    """The stand-in, with one of its streams as PyTorch's current one. PyTorch's own CUDA calls are replaced."""
    with installed(n_gpus=2) as machine:
        import cupy

        with cupy.cuda.Device(1):
            stream = cupy.cuda.Stream()
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=stream.ptr))
        monkeypatch.setattr(torch.cuda, "device", lambda device: cupy.cuda.Device(device.index))
        monkeypatch.setattr(torch, "from_dlpack", lambda result: SimpleNamespace(exported=result))
        yield SimpleNamespace(counts=machine.counts, stream=stream)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_gpu_data_and_scores_stay_on_their_gpu(pretence, short_slices, dtype):
    rows = planted(6000, 12, dtype="f4", offset=3)  # many, beside the sample for the control limits
    tensor = torch.from_numpy(rows).to(dtype)
    pca = PCA(4)
    scores = pca.fit_transform(tensor.as_subclass(OnStandIn)).exported
    assert pca.plan_.device == "cuda:1" and scores.device.id == 1
    assert pretence.counts["bytes down"] < tensor.nbytes / 2
    assert_exact(pca, values_of(tensor))
    assert_scores(pca, torch.from_numpy(scores.get()), values_of(tensor))


def test_work_follows_the_stream_that_fills_a_tensor(pretence):
    tensor = torch.full(X.shape, torch.nan)
    pretence.stream.queue.append(lambda: tensor.copy_(torch.from_numpy(X)))
    assert_exact(PCA(4).fit(tensor.as_subclass(OnStandIn)), X)


def test_a_gpu_buffer_may_be_refilled_for_each_batch(pretence):
    buffer = torch.empty(100, 12)
    batches = (buffer.copy_(batch).as_subclass(OnStandIn) for batch in torch.from_numpy(X).split(100))
    assert_exact(PCA(4).fit(batches), X)


def test_partial_fit_keeps_its_state_on_the_gpu(pretence):
    pca, rows = PCA(4), planted(600, 300, dtype="f4")
    for batch in torch.from_numpy(rows).split(200):
        pca.partial_fit(batch.as_subclass(OnStandIn))
    assert pretence.counts["bytes down"] < 300 * 300 * 8 / 4
    assert_exact(pca, rows)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    try:
        open_backend("cuda")
    except NoGpuError as error:
        pytest.skip(str(error))
    return torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
@pytest.mark.parametrize("layout", ["column-major", "strided", "in a graph"])
def test_real_cuda_tensors(cuda, dtype, layout):
    plain = torch.from_numpy(X).to(cuda, dtype)
    pca = PCA(4)
    scores = pca.fit_transform(LAYOUTS[layout](plain))
    assert scores.device == cuda and pca.plan_.device == str(cuda)
    assert on_device(next(as_source(plain).blocks(100)).values)
    assert_exact(pca, values_of(plain))
    assert_scores(pca, scores, values_of(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("side_stream", [False, True])
def test_real_streams_are_followed(cuda, side_stream):
    rows, buffer = torch.from_numpy(X).to(cuda), torch.full((100, 12), torch.nan, device=cuda)
    busy = torch.zeros(4096, 4096, device=cuda)
    torch.cuda.synchronize(cuda)

    def batches():
        for batch in rows.split(100):
            busy @ busy @ busy  # so that the copy is still waiting when the fit sees the buffer
            yield buffer.copy_(batch)

    with torch.cuda.stream(torch.cuda.Stream(cuda)) if side_stream else nullcontext():
        pca = PCA(4).fit(batches())
        scores = pca.transform(batches())
    assert_exact(pca, X)
    assert_scores(pca, scores, X)
