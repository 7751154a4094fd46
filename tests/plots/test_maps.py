import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, plots, read
from pca_gpu.plots.fields import ScoreImages
from pca_gpu.report import write_report

VALUES = np.random.default_rng(0).normal(size=(30, 5, 1, 4))
VALUES[:, 0, 0, 1] = np.nan
FIELD = xr.DataArray(VALUES, {"time": range(30), "$lon^": [180, 270, 0, 45, 90], "level": [5], "lat": [60, 20, 0, -20]})


def test_each_weight_is_drawn_at_its_coordinates():
    pca = PCA(3, missing="drop").fit(FIELD)
    ax = plots.maps(pca, Figure().add_subplot())
    ax.figure.draw_without_rendering()
    for panel, expected in zip(ax.child_axes, pca.maps().squeeze().sortby(["lat", "$lon^"]), strict=True):
        assert_array_equal(panel.collections[0].get_array().filled(np.nan), expected.T)
        assert_allclose([panel.get_xlim(), panel.get_ylim()], [(-22.5, 315), (-30, 80)])


def test_maps_of_covariances_are_in_the_units_of_the_data():
    frames = np.random.default_rng(0).normal(size=(30, 4, 5)) * 100
    pca = PCA(1).fit(read(frames, sample_dims=0))
    (panel,) = plots.maps(pca, Figure().add_subplot(), kind="covariances").child_axes
    scores = pca.transform(frames.reshape(30, -1))[:, 0]
    expected = np.tensordot(scores / scores.std(ddof=1), frames, 1) / 29
    assert_allclose(panel.collections[0].get_array(), expected)


def test_images_have_their_first_row_at_the_top():
    pca = PCA(2).fit(read(VALUES[:, 1:, 0]))
    assert all(panel.yaxis_inverted() for panel in plots.maps(pca, Figure().add_subplot()).child_axes)
    colour = PCA(2).fit(read(np.random.default_rng(0).random((9, 4, 5, 3))))
    panels = plots.maps(colour, Figure().add_subplot()).child_axes
    assert [panel.images[0].get_array().shape for panel in panels] == [(4, 5, 3)] * 2
    with pytest.raises(ValueError, match="two axes"):
        plots.maps(PCA(2).fit(VALUES[:, 1, 0]))


def test_a_large_scene_is_shown_by_evenly_spaced_pixels():
    scenes = np.random.default_rng(0).normal(size=(2, 1001, 7, 3))
    source = read(scenes, sample_dims=(0, 1, 2))
    pca = PCA(2).fit(source)
    scores = pca.transform(scenes.reshape(-1, 3))
    images = ScoreImages(pca, source.sample_grid)
    for start in range(0, len(scores), 999):
        images.add(start, scores[start : start + 999])
    shown = images.draw(Figure().add_subplot()).child_axes[1].collections[0].get_array()
    assert_allclose(shown, scores.reshape(2, 1001, 7, 2)[0, ::3, ::3, 1] / pca.explained_variance_[1] ** 0.5)


def test_the_report_shows_maps(tmp_path):
    write_report(PCA(3, missing="drop").fit(FIELD), FIELD, tmp_path / "report.html")
    assert 'alt="Maps"' in (tmp_path / "report.html").read_text()
