"""The opening of the report: how many rows raise an alarm, since when, and because of which features."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from pca_gpu.analysis.diagnostics.contributions import contributions
from pca_gpu.analysis.episodes import is_excess
from pca_gpu.analysis.wording import counted
from pca_gpu.core.arrays import Block, Floats
from pca_gpu.passes.steps import through
from pca_gpu.plots.canvas import axes_for, plain
from pca_gpu.plots.components import are_ordered
from pca_gpu.plots.monitoring import alarm_episodes, draw_contributions, draw_control, expected_share
from pca_gpu.plots.survey import Survey, joined
from pca_gpu.plots.timeline import Columns, Timeline, has_alarm, rows_of
from pca_gpu.report.page import Html, figure, percent, table, tag

MOST_EPISODES = 8  # listed
MOST_BARS = 8
CONTROL_SIZE = 12.0, 4.6  # inches
CAUSES_SIZE = 12.0, 2.6
FAR_OUT = 10  # times its limit, at which one row is news by itself
SHARP_FROM = 0.9  # the share of alarms at which a stretch has a definite first row
BEYOND_TAILS = 0.25  # a share of alarms that heavy tails alone hardly give
MOST_CAUSES = 3  # features that are named
LEAST_CAUSE = 0.03  # the share that one needs
LEAST_BAND = 0.15  # and that a band of neighbouring features needs
USUAL_UP_TO = 4  # times a feature's mean contribution, which is two standard deviations
BAND_LEVEL = 1.5  # times an even share, which each feature of a band has


def alarms(survey: Survey, timeline: Timeline, are_in_order: bool) -> Html:
    """The verdict on the rows. Only if they `are_in_order` does it tell when, with a control chart."""
    bins = timeline.bins
    n_alarms = int(bins["alarms_sum"].sum())
    expected = expected_share(survey.monitor)
    episodes = alarm_episodes(timeline, survey.monitor) if are_in_order else []
    are_many = bool(episodes) or is_excess(n_alarms, survey.n_complete, expected)
    behind = _rows_in(survey, timeline, episodes) if episodes else survey.alarmed
    n_behind = len(behind["row"]) if are_many else 0
    worst = rows_of(survey.outliers, [0])
    is_far_out = bool(n_alarms) and worst["priority"][0] >= FAR_OUT

    sentences = [
        f"{percent(n_alarms / survey.n_complete)} of the rows raise an alarm ({n_alarms:,} of "
        f"{survey.n_complete:,}), against {percent(expected)} expected by chance."
    ]
    if episodes:
        sentences.append(_when(timeline, episodes))
    elif are_many:
        sentences.append("The alarms have no clear start. " * are_in_order + _throughout(n_alarms / survey.n_complete))
    elif not expected:
        sentences.append("This model sets no control limits, so it cannot tell which rows are unusual.")
    elif n_alarms:
        sentences.append("That is no clear excess" + (", and the alarms do not cluster." if are_in_order else "."))
    if n_behind:
        sentences.append(f"The features behind them: {causes(survey, behind)}.")
    elif is_far_out:
        sentences.append(f"But row {worst['row'][0]:,} is far beyond a limit. The features: {causes(survey, worst)}.")
    if n_incomplete := survey.n_rows - survey.n_complete:
        sentences.append(f"Not counted, because of missing values: {counted(n_incomplete, 'more row')}.")
    paragraphs = (tag("p", sentence) for sentence in sentences)
    parts = [tag("div", *paragraphs, class_="verdict raised" if are_many or is_far_out else "verdict")]

    if len(episodes) > 1:
        parts.append(_episode_table(survey, timeline, episodes))
    if are_in_order:
        parts.append(control_chart(survey, timeline))
    if n_behind:
        caption = (
            f"Each feature's share of the rise in T² or SPE, beyond its own usual part, in "
            f"{counted(n_behind, 'row')} with an alarm. "
            "A fault in one feature also raises those that usually move with it."
        )
        parts.append(figure(partial(_draw_causes, survey, behind), CAUSES_SIZE, "Features behind the alarms", caption))
    return tag("section", *parts)


def control_chart(survey: Survey, timeline: Timeline) -> Html:
    caption = "Red marks are alarms. Any stretches in which they cluster are shaded."
    return figure(partial(draw_control, timeline, survey.monitor), CONTROL_SIZE, "Control chart", caption)


def _when(timeline: Timeline, episodes: list[slice]) -> str:
    bins = timeline.bins
    inside = np.zeros(len(bins["rows_sum"]), bool)
    inside[np.r_[tuple(episodes)]] = True
    is_sharp = not bins.width and bins["alarms_sum"][inside].sum() > SHARP_FROM * bins["rows_sum"][inside].sum()
    about = "" if is_sharp else "about "
    began, ended = map(timeline.describe, _span(timeline, inside))
    start = f"are there from the start, at {began}," if inside[0] else f"began at {about}{began}"
    end = "go on to the end" if inside[-1] else f"ended at {about}{ended}"
    stretches = "that stretch" if len(episodes) == 1 else f"{len(episodes):,} separate stretches"
    sentence = f"The alarms {start} and {end}. In {stretches}, {_share(timeline, inside)} of the rows raise one"
    return sentence + ("." if inside.all() else f", and elsewhere {_share(timeline, ~inside)}.")


def _throughout(share: float) -> str:
    if share > BEYOND_TAILS:
        return "The model does not describe these rows."
    return "A small fault does that, and so do rows that vary more than the fitted ones."


def _episode_table(survey: Survey, timeline: Timeline, episodes: list[slice]) -> Html:
    bins = timeline.bins
    largest = sorted(episodes, key=lambda episode: -bins["alarms_sum"][episode].sum())[:MOST_EPISODES]
    lines = []
    for episode in sorted(largest, key=lambda episode: episode.start):
        first, last = map(timeline.describe, _span(timeline, episode))
        rows = _rows_in(survey, timeline, [episode])
        cause = causes(survey, rows) if len(rows["row"]) else ""
        lines.append((first, last, f"{bins['rows_sum'][episode].sum():,.0f}", _share(timeline, episode), cause))
    if len(episodes) > len(lines):
        lines.append((f"and {len(episodes) - len(lines):,} with fewer alarms", "", "", "", ""))
    return table(["From", "To", "Rows", "With an alarm", "Mostly from"], lines, [False, False, True, True, False])


def _span(timeline: Timeline, bins: slice | np.ndarray) -> tuple[float, float]:
    return timeline.bins["place_min"][bins][0], timeline.bins["place_max"][bins][-1]


def _rows_in(survey: Survey, timeline: Timeline, episodes: list[slice]) -> Columns:
    """The sampled alarms in these episodes. An episode too short to be in the sample may be among the outliers."""
    rows = joined([survey.alarmed, survey.outliers])
    rows = rows_of(rows, np.unique(rows["row"], return_index=True)[1])
    places = rows["time" if timeline.time else "row"]
    spans = [_span(timeline, episode) for episode in episodes]
    is_inside = np.any([(first <= places) & (places <= last) for first, last in spans], axis=0)
    return rows_of(rows, np.flatnonzero(is_inside & has_alarm(rows)))


def _draw_causes(survey: Survey, rows: Columns, ax: Axes) -> None:
    draw_contributions(survey.pca, {"share": feature_shares(survey, rows)}, "Share", axes_for(ax), MOST_BARS)
    (ax.xaxis if ax.patches else ax.yaxis).set_major_formatter(PercentFormatter(1))


def _share(timeline: Timeline, bins: slice | np.ndarray) -> str:
    return percent(timeline.bins["alarms_sum"][bins].sum() / timeline.bins["rows_sum"][bins].sum())


@np.errstate(all="ignore")
def feature_shares(survey: Survey, rows: Columns) -> Floats:
    """Each feature's mean share of the measure that is further out. Every row counts equally, however far out it is.

    Only what goes beyond a feature's usual contribution counts, or the noisiest feature would be blamed for any fault.
    A row in which a constant column has moved is put down to that column.
    """
    model = survey.view.model
    steps = survey.monitor.steps(survey.view.options, checks=True)
    values = through(steps, Block(rows["values"]), survey.source).values
    t2_parts, spe_parts = contributions(survey.monitor, values)
    squares = model.components**2  # which give the features' mean contributions in the fitted rows
    t2_parts -= USUAL_UP_TO * (model.explained_variance > 0) @ squares
    spe_parts -= USUAL_UP_TO * (model.diagonal - model.explained_variance @ squares).clip(0)
    t2_excess, spe_excess = survey.excess(rows)
    parts = np.where((spe_excess > t2_excess)[:, None], spe_parts, t2_parts).clip(0)

    subspace = survey.monitor.subspace()
    has_moved = np.zeros(parts.shape, bool)
    has_moved[:, subspace.constant] = np.abs(values - subspace.mean)[:, subspace.constant] > subspace.tolerance
    parts = np.where(has_moved.any(axis=1, keepdims=True), has_moved, parts)
    shares = np.nan_to_num(parts / np.nansum(parts, axis=1, keepdims=True)).sum(axis=0)
    return shares / (shares.sum() or 1)


def causes(survey: Survey, rows: Columns) -> str:
    """The features with the largest shares, as in "flow (62%), level (11%)". In a spectrum they may be bands."""
    shares = feature_shares(survey, rows)
    groups = _bands(shares) if are_ordered(survey.pca) else []
    if not groups:
        groups = [range(column, column + 1) for column in np.flatnonzero(shares >= LEAST_CAUSE)]
    phrases = []
    for group in sorted(groups, key=lambda group: -shares[group].sum())[:MOST_CAUSES]:
        names = " to ".join(plain(survey.view.schema.labels[column], 40) for column in sorted({group[0], group[-1]}))
        is_constant = not survey.view.model.variance[group].any()
        phrases.append(f"{names}, constant in the fit" if is_constant else f"{names} ({shares[group].sum():.0%})")
    return ", ".join(phrases) or "no single feature"


def _bands(shares: Floats) -> list[range]:
    edges = np.flatnonzero(np.diff(shares > BAND_LEVEL / len(shares), prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2) if shares[start:stop].sum() >= LEAST_BAND]
