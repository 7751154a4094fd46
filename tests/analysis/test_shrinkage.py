"""New rows of wide data score nearer to 0 than the fitted ones, unless that is undone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA
from pca_gpu.cli import main
from tests.devices import device  # noqa: F401
from tests.reference import with_holes

N_ROWS, N_FEATURES = 150, 3000
STRENGTHS = np.array([60.0, 25.0])  # the true eigenvalues, in units of the noise


def spiked(n_rows, seed):
    deviations = np.sqrt(np.r_[STRENGTHS, np.ones(N_FEATURES - 2)])
    return 4 + 3 * np.random.default_rng(seed).normal(0, deviations, (n_rows, N_FEATURES))


FITTED, NEW = spiked(N_ROWS, 0), spiked(600, 1)


@pytest.mark.parametrize("k", [2, 8, None])
def test_unshrunk_scores_have_the_spread_of_the_fitted_ones(device, k):
    pca = PCA(k, device=device).fit(FITTED)
    plain, unshrunk = pca.transform(NEW), pca.transform(NEW, unshrink=True)
    assert_allclose((plain / unshrunk)[0, :2], (STRENGTHS - 1) / (STRENGTHS + N_FEATURES / N_ROWS - 1), rtol=0.12)
    assert_allclose(unshrunk[:, :2].std(axis=0) / np.sqrt(pca.explained_variance_[:2]), 1, rtol=0.15)
    assert_array_equal(unshrunk[:, 2:], plain[:, 2:])  # the other components are noise


def test_it_goes_with_selection_whitening_gaps_and_unit_length():
    pca = PCA(4).fit(FITTED)
    factors = (pca.transform(NEW[:1], unshrink=True) / pca.transform(NEW[:1]))[0, 1:]
    later = pca.select(slice(1, None), whiten=True).set_params(missing="em")
    rows = with_holes(NEW[:5], 0.1)
    expected = later.transform(rows) * factors
    assert_allclose(later.transform(rows, unshrink=True), expected)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert_allclose(later.transform(rows, unshrink=True, unit_length=True), expected)


@pytest.mark.parametrize("X", [FITTED[:, :5], np.ones((20, 30)), FITTED[:, :1], np.outer(FITTED[:, 0], FITTED[0, :9])])
def test_tall_or_exact_data_is_all_but_unchanged(X):
    pca = PCA(1).fit(X)
    assert_allclose(pca.transform(X, unshrink=True), pca.transform(X), rtol=0.01)


def run(arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)


def test_the_commands_say_so_and_undo_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("fitted.npy", FITTED)
    np.save("tall.npy", FITTED[:, :5])
    np.save("new.npy", NEW[:9])
    for name, is_said in ("tall.npy", False), ("fitted.npy", True):
        run(["fit", name, "-k", "2", "-o", "model.npz"])
        assert ("--unshrink" in capsys.readouterr().out) == is_said
        run(["fit", name, "-k", "2", "--json"])
        assert ("--unshrink" in capsys.readouterr().out) == is_said
    run(["report", "model.npz", "new.npy", "-o", "report.html"])
    assert "scores of new rows shrink" in (tmp_path / "report.html").read_text("utf-8")
    run(["transform", "model.npz", "new.npy", "-o", "scores.npy", "--unshrink"])
    assert_allclose(np.load("scores.npy"), PCA(2).fit(FITTED).transform(NEW[:9], unshrink=True))


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_left_alone_under_unequal_feature_weights(seed):
    fitted, new = np.split(np.random.default_rng(seed).normal(size=(300, 600)), [240])
    pca = PCA(2, feature_weight=np.cos(np.linspace(-1.5, 1.5, 600))).fit(fitted)
    np.testing.assert_allclose(pca.transform(new, unshrink=True), pca.transform(new))
