"""Models exported to scikit-learn and PyTorch give the scores that `transform` gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.decomposition import PCA as ReferencePCA
from sklearn.preprocessing import normalize

from pca_gpu import PCA, read

rng = np.random.default_rng(0)
COUNTS, NEW_COUNTS = rng.poisson(rng.gamma(1, 5, (2, 200, 8))).astype(float)
NEW_COUNTS[0] = 0
LINEAR = {
    "standardize": st.sampled_from([False, True, "pareto"]),
    "feature_weight": st.sampled_from([None, np.arange(8.0)]),
    "center": st.booleans(),
    "whiten": st.booleans(),
}
STEPS = {"normalize": st.sampled_from([None, "l2", "total", 1e4]), "log1p": st.booleans()}
CLIPPED = {"standardize": st.just(True), "clip": st.just(1.5)}
PARAMETERS = st.fixed_dictionaries(LINEAR | STEPS) | st.fixed_dictionaries(STEPS | CLIPPED)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def with_gaps(counts):
    """Some cells are missing, and so is all of one column."""
    is_missing = np.random.default_rng(1).random(counts.shape) < 0.1
    is_missing[:, 3] = True
    return np.where(is_missing, np.nan, counts)


@settings(max_examples=40)
@given(PARAMETERS)
def test_both_exports_repeat_every_step(torch, parameters):
    pca = PCA(4, **parameters).fit(COUNTS)
    expected = pca.transform(NEW_COUNTS)
    assert_allclose(pca.to_sklearn().transform(NEW_COUNTS), expected, atol=1e-9)
    assert_allclose(pca.to_torch()(torch.tensor(NEW_COUNTS)), expected, atol=1e-9)


@pytest.mark.parametrize("steps", [{}, {"log1p": True, "standardize": True, "clip": 2}, {"normalize": "l2"}])
def test_gaps_are_filled_or_refused(torch, steps):
    pca = PCA(3, missing="mean", **steps).fit(with_gaps(COUNTS))
    rows = with_gaps(NEW_COUNTS)
    assert_allclose(pca.to_torch()(torch.tensor(rows)), pca.transform(rows), atol=1e-9)
    if "normalize" in steps:
        with pytest.raises(ValueError, match="NaN"):
            pca.to_sklearn().transform(rows)
        rows = NEW_COUNTS
    assert_allclose(pca.to_sklearn().transform(rows), pca.transform(rows), atol=1e-9)


def test_a_plain_model_becomes_a_plain_pca():
    exported = PCA(3).fit(COUNTS).to_sklearn()
    reference = ReferencePCA(3).fit(COUNTS)
    assert type(exported) is ReferencePCA
    for name in ("components_", "mean_", "explained_variance_ratio_", "singular_values_", "n_samples_"):
        assert_allclose(getattr(exported, name), getattr(reference, name), atol=1e-10)
    assert_allclose(exported.score(NEW_COUNTS), reference.score(NEW_COUNTS))


def test_a_pipeline_needs_none_of_our_code_and_takes_sparse_rows():
    pca = PCA(3, normalize="total", log1p=True, standardize=True).fit(COUNTS)
    pickled = pickle.dumps(pca.to_sklearn())
    assert b"pca_gpu" not in pickled
    assert_allclose(pickle.loads(pickled).transform(csr_array(NEW_COUNTS)), pca.transform(NEW_COUNTS), atol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [{}, {"log1p": True}, {"normalize": "l2", "standardize": True}])
def test_the_names_of_columns_are_checked(steps):
    frame = pd.DataFrame(COUNTS, columns=list("abcdefgh"))
    pca = PCA(2, **steps).fit(frame)
    exported = pca.to_sklearn()
    assert_allclose(exported.transform(frame), pca.transform(frame), atol=1e-9)
    assert list(exported.get_feature_names_out()) == ["pca0", "pca1"]
    with pytest.raises(ValueError, match="same order"):
        exported.transform(frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    "parameters", [{}, {"normalize": "l2", "center": False}, {"standardize": True, "whiten": True, "missing": "mean"}]
)
def test_onnx(parameters):
    skl2onnx = pytest.importorskip("skl2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = (with_gaps(COUNTS) if "missing" in parameters else COUNTS).astype("float32")
    rows[:, 0] = 7  # so that the last component is null
    pca = PCA(**parameters).fit(rows)
    session = onnxruntime.InferenceSession(skl2onnx.to_onnx(pca.to_sklearn(), rows[:1]).SerializeToString())
    assert_allclose(session.run(None, {"X": rows})[0], pca.transform(rows), atol=2e-5)


@pytest.mark.parametrize("steps", [{"normalize": "l2"}, {"normalize": "pearson"}, {"normalize": 100, "log1p": True}])
def test_torch_passes_gradients(torch, steps):
    pca = PCA(3, whiten=True, missing="mean", **steps).fit(COUNTS)
    module = pca.to_torch()
    rows = torch.tensor(COUNTS[:6].reshape(2, 3, 8) + 1, requires_grad=True)
    assert_allclose(module(rows).detach().reshape(6, 3), pca.transform(COUNTS[:6] + 1), atol=1e-9)
    assert torch.autograd.gradcheck(module, rows)
    assert not list(module.parameters())


def test_torch_keeps_its_digits_beside_a_large_mean(torch):
    rows = (COUNTS / 7 + 10_000).astype("float32")
    module = PCA(3).fit(rows).to_torch()
    with torch.autocast("cpu"):
        scores = module(torch.tensor(rows))
    assert scores.dtype == module(torch.tensor(rows).bfloat16()).dtype == torch.float32
    assert_allclose(scores, ReferencePCA(3, svd_solver="full").fit_transform(rows.astype(float)), atol=1e-4)


def test_torch_export_holds_none_of_our_code(torch):
    pca = PCA(3, normalize="l2").fit(COUNTS)
    program = torch.export.export(pca.to_torch(), (torch.tensor(COUNTS),))
    assert_allclose(program.module()(torch.tensor(NEW_COUNTS)), pca.transform(NEW_COUNTS), atol=1e-9)
    with pytest.raises(ValueError, match="has 1 features, but the model has 8"):
        pca.to_torch()(torch.ones(5, 1))


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(ValueError, match="no step for normalize='pearson'"):
        PCA(2, normalize="pearson").fit(COUNTS).to_sklearn()
    with pytest.raises(ValueError, match="a function cannot be exported"):
        PCA(2).fit(read(COUNTS).map(np.sqrt)).to_sklearn()
    with pytest.raises(ValueError, match="takes -999 for a missing value"):
        PCA(2, missing="drop").fit(read(COUNTS, na_values=-999)).to_sklearn()


@pytest.mark.parametrize("scale", [1, 1e25, 1e-25])
def test_transform_to_unit_length(device, scale):
    rows = (COUNTS * scale).astype("float32")
    scores = PCA(3, device=device).fit(rows).transform(rows, unit_length=True)
    assert scores.dtype == np.float32
    assert_allclose(scores, normalize(ReferencePCA(3).fit_transform(COUNTS)), atol=1e-4)


def test_unit_length_of_rows_that_stay_on_the_gpu(device):
    if device == "cpu":
        pytest.skip("It needs a GPU or the stand-in.")
    import cupy

    rows = np.vstack([COUNTS, COUNTS[:1] * 1e200, np.zeros(8)])
    scores = PCA(3, center=False).fit(COUNTS).transform(cupy.asarray(rows), unit_length=True).get()
    assert_allclose(np.linalg.norm(scores, axis=1), [*np.ones(len(COUNTS) + 1), 0])


@pytest.mark.parametrize("export", ["to_sklearn", "to_torch"])
def test_integers_that_an_export_would_round_are_refused(export):
    if export == "to_torch":
        pytest.importorskip("torch")
    steps = np.random.default_rng(0).integers(0, 100, (50, 2))
    with pytest.raises(ValueError, match=r"'x1' are beyond 2\^53"):
        getattr(PCA(1).fit(steps + np.array([0, 17 * 10**17])), export)()
    getattr(PCA(1).fit(steps * [1, 10**9] + [0, 17 * 10**17]), export)()  # nanoseconds, over a few minutes
