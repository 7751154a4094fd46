"""The parts of the report, in the order in which they stand."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from pca_gpu import __version__, plots
from pca_gpu.analysis import remarks
from pca_gpu.analysis.diagnostics.contributions import contributions
from pca_gpu.estimator.core import Core
from pca_gpu.plots.canvas import FIGURE_SIZE, MOST_NAMES, plain
from pca_gpu.plots.rows import draw_biplot, draw_outliers, draw_scores
from pca_gpu.plots.survey import Outlier, Survey
from pca_gpu.report.page import Html, figure, table, tag
from pca_gpu.sources.base import Source

MOST_TABLE_ROWS = 15
MOST_CAUSES = 3  # features named for an outlier
LEAST_CAUSE = 0.03  # of its measure, for a feature to be named
INCHES_PER_NAME = 0.045  # by which a heat map grows taller


def headline(pca: Core) -> Html:
    kept = "1 component keeps" if pca.n_components_ == 1 else f"{pca.n_components_:,} components keep"
    share = pca.explained_variance_ratio_.sum()
    return tag("p", f"{kept} {share:.1%} of the variance of {_counted(pca.n_features_in_, 'feature')}.")


def what_was_read(survey: Survey, source: Source) -> Html:
    pca = survey.pca
    plan = pca.plan_
    steps = [
        "centred" if pca._model.centered else "not centred",
        "not scaled" if pca.scale_ is None else "standardised",
    ]
    if pca.n_rows_dropped_:
        steps.append(f"{_counted(pca.n_rows_dropped_, 'incomplete row')} left out")
    if pca.n_cells_filled_:
        steps.append(f"{_counted(pca.n_cells_filled_, 'missing cell')} filled")
    incomplete = f", of which {survey.n_incomplete:,} are incomplete and not shown" if survey.n_incomplete else ""
    facts = {
        "Files": _listing([path.name for path in source.origin.paths]),
        "Rows": f"{survey.n_rows:,}{incomplete}",
        "Features": f"{pca.n_features_in_:,}" + (f": {_listing(names)}" if (names := source.feature_names) else ""),
        "Vector column": _listing([source.columns.vector] if source.columns.vector else []),
        "Not used": _listing(source.columns.unused),
        "Read as": "; ".join(source.origin.notes),
        "Model": f"fitted on {_counted(pca._model.n_rows, 'row')}; {', '.join(steps)}",
        "Method": f"{plan.solver} solver, {plan.precision} products, on {plan.device}",
    }
    entries = (part for name, value in facts.items() if value for part in (tag("dt", name), tag("dd", value)))
    return _section("What was read", tag("dl", *entries))


def suitability(survey: Survey) -> Html:
    found = remarks.about_model(survey.pca)
    if few := remarks.dominant_rows(survey.farthest, survey.variation, survey.n_complete):
        found.append(few)
    if found:
        verdict = tag("ul", *(tag("li", remark) for remark in found))
    else:
        correlations = "" if survey.pca.moments_ is None else "correlations, "
        verdict = tag("p", f"Checks of rows per feature, {correlations}column scales and outliers found no concern.")
    return _section("Does PCA suit this data?", verdict)


def variance(pca: Core) -> Html:
    rows = [
        (name, f"{value:.5g}", f"{share:.1%}", f"{total:.1%}") for name, value, share, total in pca.summary().rows()
    ]
    if len(rows) > MOST_TABLE_ROWS:
        rows[MOST_TABLE_ROWS - 2 : -1] = [("…", "", "", "")]
    caption = "Bars are the variance along each component; the curve is their running share."
    return _section(
        "Variance",
        _pair(
            table(["Component", "Eigenvalue", "Share", "Cumulative"], rows, [False, True, True, True]),
            figure(partial(plots.scree, pca), FIGURE_SIZE, "Scree plot", caption),
        ),
    )


def rows_and_features(survey: Survey) -> Iterator[Html]:
    pca = survey.pca
    if pca.n_components_:
        caption = "Rows that are alike lie close together."
        scores = [figure(partial(draw_scores, survey), FIGURE_SIZE, "Scores", caption)]
        if pca.n_components_ > 1:
            caption = "Each of the strongest features grows in the direction of its arrow."
            scores.append(figure(partial(draw_biplot, survey), FIGURE_SIZE, "Biplot", caption))
        yield _section("Rows", _pair(*scores))
    width, height = FIGURE_SIZE
    size = width, height + INCHES_PER_NAME * min(pca.n_features_in_, MOST_NAMES)
    pictures = []
    if pca.n_components_:
        caption = "How closely each feature follows each component, from -1 to 1."
        pictures.append(figure(partial(plots.loadings, pca, kind="correlations"), size, "Loadings", caption))
    if pca.moments_ is not None:
        caption = "Features that move together in the fitted rows; these are what PCA combines."
        pictures.append(figure(partial(plots.correlation, pca), size, "Correlations", caption))
    if pictures:
        yield _section("Features", _pair(*pictures))


def outliers(survey: Survey) -> Html:
    limits = survey.monitor.limits
    counts = [
        (name, f"{limit:.4g}" if 0 < limit < np.inf else "none", f"{count:,}", f"{count / survey.n_complete:.2%}")
        for name, limit, count in (("T²", limits.t2, survey.n_t2_alarms), ("SPE", limits.spe, survey.n_spe_alarms))
    ]
    explanation = tag(
        "div",
        table(["Measure", "Limit", "Alarms", "Share of rows"], counts, [False, True, True, True]),
        tag("p", "A high T² is an extreme case of the usual pattern. A high SPE is a row that breaks the pattern."),
        tag(
            "p",
            f"Of new Gaussian rows, {survey.monitor.alpha:.0%} would exceed each limit. "
            "Skewed or heavy-tailed data exceeds them more often.",
        ),
    )
    caption = "Rows over a dashed line raise an alarm. The numbers are row numbers."
    headings = ["Row", *(plain(name, 40) or "(unnamed)" for name in survey.ids), "T²", "SPE", "Mostly from"]
    lines = [_outlier_line(survey, outlier) for outlier in survey.outliers]
    return _section(
        "Outliers",
        _pair(figure(partial(draw_outliers, survey), FIGURE_SIZE, "Outlier map", caption), explanation),
        tag("p", f"The {_counted(len(lines), 'most outlying row')}, counted from 0. Red marks an alarm."),
        table(headings, lines, [True, *[False] * len(survey.ids), True, True, False]),
    )


def _outlier_line(survey: Survey, outlier: Outlier) -> list[object]:
    measures = outlier.measures
    numbers = [
        tag("strong" if measures[f"{name}_alarm"] else "span", f"{measures[name]:.4g}") for name in ("t2", "spe")
    ]
    ids = ["" if value is None else plain(value, 80) for value in outlier.ids]
    return [outlier.row, *ids, *numbers, ", ".join(_causes(survey, outlier)) or "no single feature"]


@np.errstate(all="ignore")
def _causes(survey: Survey, outlier: Outlier) -> list[str]:
    """Constant columns that moved, or else the features with the largest part in the measure that is further out."""
    labels = survey.pca._schema.labels
    subspace = survey.monitor.subspace()
    moved = subspace.constant[np.abs(outlier.values[0] - subspace.mean)[subspace.constant] > subspace.tolerance]
    if len(moved):
        return [f"{_listing([labels[column] for column in moved], MOST_CAUSES)}, constant in the fit"]
    worse = int(np.argmax(survey.excess(outlier.measures)))
    parts = contributions(survey.monitor, outlier.values)[worse][0]
    shares = parts / parts.sum()
    leading = np.argsort(-shares, kind="stable")[:MOST_CAUSES]
    leading = leading[shares[leading] >= LEAST_CAUSE]
    return [f"{plain(labels[column], 40)} ({shares[column]:.0%})" for column in leading]


def footer(survey: Survey) -> Html:
    shown = [
        "file and column names",
        "statistics of the columns",
        "the plotted rows' positions",
        "the outliers' measures",
    ]
    if survey.labels:
        shown.append(f"colours and a key for {plain(survey.labels.name, 40)!r}")
    if survey.ids:
        shown.append(f"{_listing(survey.ids)} for the rows listed")
    return tag("footer", f"Made by pca_gpu {__version__}. Of the data, this page holds only: {'; '.join(shown)}.")


def _section(heading: str, *parts: Html) -> Html:
    return tag("section", tag("h2", heading), *parts)


def _pair(*parts: Html) -> Html:
    return tag("div", *parts, class_="pair")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _listing(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(plain(name, 60) or "(unnamed)" for name in names[:most]) + rest
