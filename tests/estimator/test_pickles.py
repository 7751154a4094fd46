"""Pickles of this release, and those that earlier ones wrote, which are never written again."""

import gzip
import io
import pickle
import subprocess
import sys
from copy import deepcopy
from functools import reduce
from pathlib import Path

import joblib
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from pca_gpu import PCA, load

written = pytest.importorskip("tests.fixtures.write_pickles")

FIXTURE = Path(__file__).parents[1] / "fixtures" / "models-0.1.0.pickle"


@pytest.fixture
def old():
    return pickle.loads(FIXTURE.read_bytes())


def test_names_parameters_and_output_are_kept(old):
    frame = pytest.importorskip("pandas").DataFrame(old["X"], columns=list("abcd"))
    pca = old["models"]["named"]
    new = PCA(2, standardize=True, whiten=True).fit(frame)
    assert pca.get_params() == new.get_params()
    assert list(pca.feature_names_in_) == list("abcd")
    np.testing.assert_allclose(pca.transform(frame).to_numpy(), new.transform(frame), atol=1e-9)


def test_batches_go_on(old):
    pca = pickle.loads(pickle.dumps(old["models"]["batches"])).partial_fit(old["X"])
    whole = PCA(2, missing="mean").fit(np.vstack([old["gappy"], old["X"]]))
    np.testing.assert_allclose(pca.explained_variance_, whole.explained_variance_, rtol=1e-9)
    assert pca.n_cells_filled_ == whole.n_cells_filled_


def test_a_model_without_moments_scores(old):
    np.testing.assert_allclose(old["models"]["wide"].transform(old["wide"]), PCA(2).fit_transform(old["wide"]))


def test_an_unfitted_model_gains_the_new_parameters(old):
    assert old["models"]["unfitted"].get_params() == PCA(3, whiten=True).get_params()


FIXTURES = {
    release: pickle.loads(gzip.decompress(FIXTURE.with_name(f"pickles-{release}.gz").read_bytes()))
    for release in ("0.1.0", "0.2.0")
}
MODELS = [(release, name) for release, fixture in FIXTURES.items() for name in fixture["models"]]


def names_in(pickled):
    """The classes and functions of ours that a pickle needs."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("pca_gpu"):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    return names


def saved_and_loaded(pca):
    pca.save(file := io.BytesIO(), rows=True)
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("then", [None, "pickled", "saved"])
@pytest.mark.parametrize(("release", "name"), MODELS)
def test_a_released_pickle_gives_the_answers_that_it_gave(release, name, then):
    pickled, kind, rows, shown, expected = FIXTURES[release]["models"][name]
    if kind == "cube":
        pytest.importorskip("xarray")
    pca = pickle.loads(pickled)
    if then == "pickled":
        assert names_in(pickle.dumps(pca)) == {"pca_gpu.PCA"}
        pca = pickle.loads(pickle.dumps(pca))
    if name != "grid_weights":  # whose parameter shows an internal class
        assert repr(pca) == shown
    if then == "saved":
        pca = saved_and_loaded(pca).set_params(**pca.get_params())
    for question, answer in written.answers(pca, kind, rows).items():
        if expected[question] is None:
            assert answer is None, question
        else:
            np.testing.assert_allclose(answer, expected[question], rtol=1e-7, atol=1e-9, err_msg=question)


def test_each_kind_of_model_pickles_whole_and_names_only_our_class(tmp_path):
    pytest.importorskip("xarray")
    for name, (pca, kind, rows) in (written.first_models() | written.later_models(tmp_path)[0]).items():
        pickled = pickle.dumps(pca)
        assert names_in(pickled) == {"pca_gpu.PCA"}, name
        found, expected = (written.answers(each, kind, rows) for each in (pickle.loads(pickled), pca))
        for question, answer in expected.items():
            assert (answer is None) == (found[question] is None), (name, question)
            if answer is not None:
                np.testing.assert_allclose(found[question], answer, rtol=1e-7, atol=1e-9, err_msg=f"{name} {question}")


@pytest.mark.parametrize("release", FIXTURES)
def test_released_values_and_pipelines_open(release):
    values = {name: pickle.loads(pickled) for name, pickled in FIXTURES[release]["values"].items()}
    X = FIXTURES[release]["models"]["named"][2]
    moments, pipeline = joblib.load(io.BytesIO(FIXTURES[release]["joblib"]))
    new = make_pipeline(PCA(2), Ridge()).fit(X, X[:, 0])
    for each in moments, values["moments"]:
        np.testing.assert_allclose(each.merge(new[0].moments_).covariance(0), np.cov(X.T, ddof=0))
    for each in pipeline, values["pipeline"]:
        np.testing.assert_allclose(each.predict(X), new.predict(X))
    assert isinstance(values["plan"], type(new[0].plan_)) and str(values["plan"]).startswith("covariance on cpu")
    assert isinstance(values["limits"], type(new[0].control_limits())) and values["limits"].t2 > 9
    assert values["unfitted"].get_params() == PCA(3, whiten=True).get_params()


def test_values_that_only_the_second_release_had_open():
    fixture = FIXTURES["0.2.0"]
    values = {name: pickle.loads(pickled) for name, pickled in fixture["values"].items()}
    X, gappy = fixture["models"]["named"][2], fixture["models"]["pairwise"][2]
    rotated = PCA(2).fit(X).varimax()
    np.testing.assert_allclose(values["varimax"].transform(X), rotated.transform(X))
    assert list(values["varimax"].loadings.columns) == list(rotated.loadings.columns)
    np.testing.assert_allclose(values["pairwise_moments"].correlation(), written.pd.DataFrame(gappy).corr())
    pytest.importorskip("xarray")
    cube = written.cube(X)
    assert names_in(pickle.dumps(values["cloned"])) == {"pca_gpu.PCA"}
    reversed_cube = cube.isel(lat=[1, 0])
    expected = PCA(2, feature_weight=cube[0]).fit(cube).explained_variance_
    np.testing.assert_allclose(values["cloned"].fit(reversed_cube).explained_variance_, expected)


def test_each_value_opens_in_a_process_that_has_imported_nothing():
    code = """if True:
        import pickle, sys
        for pickled in pickle.load(sys.stdin.buffer):
            for name in [name for name in sys.modules if name.startswith("pca_gpu")]:
                del sys.modules[name]
            sys.meta_path = [finder for finder in sys.meta_path if "pca_gpu" not in type(finder).__module__]
            pickle.loads(pickled)
    """
    values = [pickled for fixture in FIXTURES.values() for pickled in fixture["values"].values()]
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(values), check=True)


@pytest.mark.parametrize("precision", ["int8x2", "int16", "float32", "int8x3", "int8x4", "int8", "float64"])
def test_a_model_opens_whichever_products_made_it(precision):
    state = PCA(2).fit(written.X).__getstate__()
    state["_entries"]["plan"]["precision"] = state["_entries"]["moments_precision"] = precision
    (pca := PCA()).__setstate__(state)
    assert pca.plan_.precision == precision


@pytest.mark.parametrize("missing", ["drop", "mean", "pairwise"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_pickled_parts_merge_to_the_same_bits(device, missing, dtype):
    rows = written.GAPPY.astype(dtype)
    rows[:20, 2] = np.nan

    def merged(sent):
        parts = [sent(PCA(2, missing=missing, device=device).partial_fit(part)) for part in np.split(rows, 4)]
        return reduce(PCA.merge, parts)

    found, expected = merged(lambda pca: pickle.loads(pickle.dumps(pca))), merged(lambda pca: pca)
    np.testing.assert_array_equal(found.moments_.scatter, expected.moments_.scatter)
    np.testing.assert_allclose(found.components_, expected.components_, atol=0 if device == "cpu" else 1e-12, rtol=0)


def test_a_pickle_keeps_parameters_and_attributes_as_they_stand():
    pca = PCA(2).partial_fit(written.X).set_params(n_components="nonsense", center=False)
    pca.note = {"site": 3}
    for copied in pickle.loads(pickle.dumps(pca)), deepcopy(pca):
        assert copied.get_params() == pca.get_params()
        assert copied.note == pca.note and copied.note is not pca.note
        np.testing.assert_array_equal(copied.components_, pca.components_)


def test_a_pickle_of_a_later_release_is_refused():
    state = PCA(2).fit(written.X).__getstate__()
    state["_entries"]["version"] = 99
    with pytest.raises(ValueError, match=r"version 99 .* Upgrade pca_gpu"):
        PCA().__setstate__(state)
