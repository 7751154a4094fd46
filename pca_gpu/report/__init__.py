"""One self-contained page about a model and some data."""

from math import isclose
from typing import Any

from pca_gpu._util.atomic import replacing
from pca_gpu._util.paths import StorageOptions, StrPath, located
from pca_gpu.analysis.episodes import is_excess
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import view_of
from pca_gpu.plots.colours import colouring_for
from pca_gpu.plots.fields import ScoreImages, are_pixels
from pca_gpu.plots.survey import Survey
from pca_gpu.plots.timeline import Timeline
from pca_gpu.report import sections
from pca_gpu.report.alarms import alarms, control_chart
from pca_gpu.report.page import Html, document
from pca_gpu.sinks.targets import check_overwrite
from pca_gpu.sources import named_paths, with_storage_options
from pca_gpu.sources.base import Source
from pca_gpu.sources.tables.columns import id_columns, is_identifier

MOST_IDS = 2
SAME_VARIATION = 1e-4  # relative; rows that differ by less from the fit's are taken for the fitted rows


def write_report(
    pca: Core,
    X: Any,
    out: StrPath,
    *,
    color: Any = None,
    categorical: bool | None = None,
    labels: Any = None,
    time: Any = None,
    alpha: float = 0.01,
    title: str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write an HTML page with the variance table, plots and the most outlying rows.

    For new rows, or rows that have times, it opens with those that exceed a control limit, and the causes.
    It reads `X` once, in bounded memory. The page works offline, and has no scripts.

    Parameters
    ----------
    pca : a fitted PCA
    X : anything that `transform` takes
    out : path
        An earlier file is replaced only once the new one is whole.
    color, categorical, labels
        What colours the scores, as in `plots.scores`.
    time : str, sequence or False, optional
        The time of each row, as in `plots.control`.
    alpha : float
        The false-alarm rate of each control limit.
    title : str, optional
        The page's heading.
    overwrite : bool
        Replace an existing file even if `X` is a query or an iterator, which may be reading that very file.
    storage_options : dict, optional
        If `X` or `out` is a URL, the arguments of its fsspec file system.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from pca_gpu import PCA
    >>> from pca_gpu.report import write_report
    >>> X = load_wine(as_frame=True).data
    >>> write_report(PCA(3, standardize=True).fit(X), X, "wine.html", title="Wine")
    """
    X = with_storage_options(X, storage_options)
    labels = with_storage_options(labels, storage_options)[0] if named_paths(labels) else labels
    out = located(out, storage_options)
    source = view_of(pca).rows(X)
    check_overwrite(source, [out], overwrite)
    with replacing(out, [*source.origin.paths, *named_paths(X), *named_paths(labels)]) as temporary:
        timeline = Timeline(X, source, time)
        pixels = source.sample_grid if are_pixels(source.sample_grid) else None
        survey = Survey(
            pca,
            source,
            colouring=colouring_for(X, source, color, categorical, labels),
            alpha=alpha,
            ids=_id_columns(source, color),
            timeline=timeline,
            images=ScoreImages(pca, pixels) if pixels and pca.n_components_ else None,
        )
        parts = _parts(survey, timeline, are_in_order=pixels is None or time is not None)
        page = document(title or "Principal component analysis", filter(None, parts))
        temporary.write_text(page, "utf-8", "xmlcharrefreplace")


def _parts(survey: Survey, timeline: Timeline, are_in_order: bool) -> list[Html | None]:
    """The page's sections. Alarms are news only in new rows, or in rows that have times."""
    leads_with_alarms = (are_in_order and timeline.time is not None) or not _are_fitted_rows(survey)
    return [
        sections.headline(survey.pca),
        alarms(survey, timeline, are_in_order) if leads_with_alarms else None,
        sections.score_images(survey),
        sections.suitability(survey),
        sections.variance(survey),
        *sections.rows_and_features(survey),
        sections.outliers(survey),
        control_chart(survey, timeline) if are_in_order and not leads_with_alarms else None,
        sections.what_was_read(survey),
        sections.footer(survey),
    ]


def _are_fitted_rows(survey: Survey) -> bool:
    """Guess whether these are the fitted rows, from their count and their total sum of squares.

    The tolerance is wider if the fit filled missing values, unless the rows raise many alarms.
    """
    model = survey.view.model
    tolerance = SAME_VARIATION
    if not is_excess(max(survey.n_t2_alarms, survey.n_spe_alarms), survey.n_complete, survey.monitor.alpha):
        tolerance += 2 * model.n_filled / (model.n_rows * len(model.mean))
    fitted_variation = model.total_variance * (model.count - 1)
    return survey.n_complete == model.n_rows and isclose(survey.variation, fitted_variation, rel_tol=tolerance)


def _id_columns(source: Source, color: Any) -> list[str]:
    """The columns that are named like identifiers, or else the first. Others may be private, and reports are shared."""
    names = [name for name in id_columns(source) if name != str(color)]
    first = [name for name in source.columns.names[:1] if name in names]
    return [name for name in names if is_identifier(name)][:MOST_IDS] or first
