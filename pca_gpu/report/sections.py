"""The parts of the report, in the order in which they stand."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from pca_gpu import __version__, plots
from pca_gpu.analysis import remarks, wording
from pca_gpu.analysis.wording import counted, some_names
from pca_gpu.estimator.core import Core
from pca_gpu.plots.canvas import FIGURE_SIZE, MOST_NAMES, plain
from pca_gpu.plots.components import are_ordered
from pca_gpu.plots.fields import MOST_MAPS, figure_size, has_maps
from pca_gpu.plots.rows import draw_biplot, draw_outliers, draw_scores
from pca_gpu.plots.survey import Survey
from pca_gpu.plots.timeline import MEASURES, rows_of
from pca_gpu.report.alarms import causes
from pca_gpu.report.page import Html, figure, pair, percent, section, table, tag

MOST_TABLE_LINES = 20
MOST_FACT_LETTERS = 600
LOG_SCALE_FROM = 100  # the ratio of the first eigenvalue to the last kept, past which small bars would not show
INCHES_PER_NAME = 0.045  # by which a heat map grows taller


def headline(pca: Core) -> Html:
    kept = "1 component keeps" if pca.n_components_ == 1 else f"{pca.n_components_:,} components keep"
    share = pca.explained_variance_ratio_.sum()
    return tag("p", f"{kept} {percent(share)} of the variance of {counted(pca.n_features_in_, 'feature')}.")


def what_was_read(survey: Survey) -> Html:
    source = survey.source
    n_incomplete = survey.n_rows - survey.n_complete
    of_input = {
        "Files": some_names([path.name for path in source.origin.paths]),
        "Rows": f"{survey.n_rows:,}" + f", of which {n_incomplete:,} are incomplete and not shown" * bool(n_incomplete),
        "Not used": "" if source.sample_grid else some_names(source.columns.unused),
        "Read as": "; ".join(source.origin.notes),
    }
    of_fit = dict([*wording.data_facts(survey.view), *wording.method_facts(survey.view.model)])
    of_fit.pop("Not used", None)
    return pair(section("What was read", _facts(of_input)), section("The fit", _facts(of_fit)))


def _facts(facts: dict[str, str]) -> Html:
    entries = [(tag("dt", name), tag("dd", plain(text, MOST_FACT_LETTERS))) for name, text in facts.items() if text]
    return tag("dl", *chain(*entries))


def suitability(survey: Survey) -> Html:
    found = remarks.about_model(survey.view, survey.pca.moments_)
    if few := remarks.dominant_rows(survey.farthest, survey.variation, survey.n_complete):
        found.append(few)
    if found:
        verdict = tag("ul", *(tag("li", remark) for remark in found))
    else:
        correlations = "" if survey.pca.moments_ is None else "correlations, "
        checks = f"rows per feature, {correlations}column scales and rows that dominate"
        verdict = tag("p", f"Checks of {checks} found no obstacle to PCA.")
    return section("Does PCA suit this data?", verdict)


def score_images(survey: Survey) -> Html | None:
    if not (images := survey.images):
        return None
    caption = "Each pixel's score on each leading component, or grey if it has none. Of several scenes, the first."
    size = figure_size(images.grid, len(images.scores))
    return section("The scene", figure(images.draw, size, "Score images", caption))


def variance(survey: Survey) -> Html:
    pca = survey.pca
    numbers = table(*wording.variance_table(survey.view.model, MOST_TABLE_LINES), [False, True, True, True])
    caption = "Bars are the variance along each component; the curve is their running share."
    values = pca.explained_variance_[pca.explained_variance_ > 0]
    log = True if len(values) and values[0] > LOG_SCALE_FROM * values[-1] else None
    scree = figure(partial(plots.scree, pca, log=log), FIGURE_SIZE, "Scree plot", caption)
    return section("Variance", pair(numbers, scree))


def rows_and_features(survey: Survey) -> Iterator[Html]:
    pca = survey.pca
    is_ordered = are_ordered(pca)
    if pca.n_components_:
        caption = "Rows that are alike lie close together."
        scores = [figure(partial(draw_scores, survey), FIGURE_SIZE, "Scores", caption)]
        if pca.n_components_ > 1 and not is_ordered and not has_maps(pca):
            caption = "Each of the strongest features grows in the direction of its arrow."
            scores.append(figure(partial(draw_biplot, survey), FIGURE_SIZE, "Biplot", caption))
        yield section("Rows", pair(*scores))
    if has_maps(pca) and (grid := survey.view.schema.grid):
        caption = "The weight of each cell in each component."
        size = figure_size(grid, min(pca.n_components_, MOST_MAPS))
        yield section("Features", figure(partial(plots.maps, pca), size, "Maps", caption))
        return
    width, height = FIGURE_SIZE
    size = width, height + INCHES_PER_NAME * min(pca.n_features_in_, MOST_NAMES)
    pictures = []
    if is_ordered:
        caption = "The weight of each feature in each component."
        pictures.append(figure(partial(plots.curves, pca), size, "Loadings", caption))
    elif pca.n_components_:
        caption = "How closely each feature follows each component, from -1 to 1."
        pictures.append(figure(partial(plots.loadings, pca, kind="correlations"), size, "Loadings", caption))
    if pca.moments_ is not None:
        caption = "Features that move together in the fitted rows; these are what PCA combines."
        pictures.append(figure(partial(plots.correlation, pca), size, "Correlations", caption))
    if pictures:
        yield section("Features", pair(*pictures))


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
        tag("p", f"Of ordinary rows, about {100 * survey.monitor.alpha:g}% exceed each limit."),
    )
    caption = "Rows over a dashed line raise an alarm. The numbers are row numbers."
    ids = ["Pixel"] * bool(survey.images) + [plain(name, 40) or "(unnamed)" for name in survey.ids]
    headings = ["Row", *ids, "T²", "SPE", "Mostly from"]
    lines = [_outlier_line(survey, place) for place in range(len(survey.outliers["row"]))]
    return section(
        "Outliers",
        pair(figure(partial(draw_outliers, survey), FIGURE_SIZE, "Outlier map", caption), explanation),
        tag("p", f"The {counted(len(lines), 'most outlying row')}, counted from 0. Red marks an alarm."),
        table(headings, lines, [True, *[False] * len(ids), True, True, False]),
    )


def _outlier_line(survey: Survey, place: int) -> list[object]:
    outlier = rows_of(survey.outliers, place)
    numbers = [tag("strong" if outlier[f"{name}_alarm"] else "span", f"{outlier[name]:.4g}") for name in MEASURES]
    ids = [survey.images.pixels.describe(outlier["row"])] if survey.images else []
    ids += ["" if value is None else value for value in outlier["ids"].row(0)] if survey.ids else []
    cause = causes(survey, rows_of(survey.outliers, [place]))
    return [outlier["row"], *(plain(value, 80) for value in ids), *numbers, cause]


def footer(survey: Survey) -> Html:
    shown = [
        "file and column names",
        "statistics of the columns",
        "the plotted rows' positions",
        "the outliers' measures",
    ]
    if survey.colouring:
        shown.append(f"colours and a key for {plain(survey.colouring.name, 40)!r}")
    if survey.images:
        shown.append("images of the scene's scores")
    if survey.timeline and survey.timeline.time:
        shown.append("the times in the control chart")
    if survey.ids:
        shown.append(f"{plain(some_names(survey.ids), 80)} for the rows listed")
    return tag("footer", f"Made by pca_gpu {__version__}. Of the data, this page holds only: {'; '.join(shown)}.")
