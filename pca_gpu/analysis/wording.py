"""A fit in words, for the summary of the command line and for the report alike."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.analysis.tables import component_names, shares
from pca_gpu.core.model import ImportedModel, Model
from pca_gpu.core.options import PerFeature
from pca_gpu.core.preprocessing import Preprocessing

if TYPE_CHECKING:
    from pca_gpu.estimator.fitted import FittedView

MOST_UNUSED_NAMES = 40  # more than of the others, because a feature that was left out by mistake should be noticed
SCALINGS = {"pareto": "Pareto scaling", "binomial": "binomial scaling"}
NORMALISATIONS = {"l2": "rows of unit length", "pearson": "Pearson residuals"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some_names(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(name or "(unnamed)" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def data_facts(view: "FittedView") -> Iterator[tuple[str, str]]:
    """Labelled lines on what was fitted."""
    schema = view.schema
    yield "Rows", _rows(view.model)
    features = f"{schema.n_features:,}"
    if schema.vector_column is not None:
        features += f", the vectors in {schema.vector_column}"
    elif schema.grid and len(schema.grid.dims) > 1:
        features += f", on a grid of {schema.grid}"
    elif schema.feature_names:
        features += f": {some_names(schema.feature_names)}"
    yield "Features", features
    if schema.unused_columns:
        yield "Not used", some_names(schema.unused_columns, MOST_UNUSED_NAMES)
    if len(empty := np.flatnonzero(~view.model.used)):
        names = "" if schema.grid else f": {some_names(np.take(schema.labels, empty).tolist())}"
        yield "Empty", f"{len(empty):,} left out{names}"
    scaling = steps(view) + ["not centred"] * (not view.model.centered) + ["whitened scores"] * view.whiten
    yield "Scaling", ", ".join(scaling)


def method_facts(model: Model) -> list[tuple[str, str]]:
    """Labelled lines on how the fit ran."""
    plan = model.plan
    passes = "1 pass" if plan.passes == 1 else f"{plan.passes:,} passes"
    return [("Device", plan.device), ("Solver", f"{plan.solver}, {plan.precision} products, {passes}")]


def _rows(model: Model) -> str:
    if isinstance(model, ImportedModel):
        return "not known, as the model was made from arrays"
    rows = f"{model.n_rows:,} used"
    if model.count != model.n_rows:
        rows += f", of total weight {model.count:,.10g}"
    if model.n_dropped:
        rows += f", {model.n_dropped:,} left out for missing values"
    if model.n_filled:
        how = "estimated by EM" if model.plan.solver == "em" else "filled with the column's mean"
        rows += f", {counted(model.n_filled, 'missing cell')} {how}"
    return rows


def steps(view: "FittedView") -> list[str]:
    """What the fit did to the rows before it decomposed them, in order."""
    model = view.model
    asked = model.preprocessing or Preprocessing()
    kind = view.fit_options.standardize
    scaled = "divided by given scales" if isinstance(kind, PerFeature) else SCALINGS.get(str(kind), "standardised")
    found = [
        asked.normalize is not None and _normalisation(asked),
        asked.log1p and "log(1 + x)",
        model.centered and "centred",
        model.scale is not None and scaled,
        asked.clip and f"clipped at {asked.clip:g}",
        model.feature_weight is not None and "features weighted",
    ]
    return [step for step in found if step]


def _normalisation(asked: Preprocessing) -> str:
    if asked.normalize == "total":
        return f"rows of the median total, {asked.learned.total:,g}"
    return NORMALISATIONS.get(str(asked.normalize)) or f"rows of total {asked.normalize:,g}"


def variance_table(model: Model, most_lines: int) -> tuple[list[str], list[tuple[str, ...]]]:
    """The headings and the lines. Of too many, the first few and the last are shown."""
    variances = model.explained_variance
    columns = {"Component": component_names(len(variances))}
    columns["Variance"] = [format(value, ".4f" if not value or 0.01 <= value < 1e7 else ".3e") for value in variances]
    if not isinstance(model, ImportedModel):
        columns["Share"] = [f"{share:.2%}" for share in shares(model)]
        columns["Cumulative"] = [f"{total:.2%}" for total in np.cumsum(shares(model))]
    lines = list(zip(*columns.values(), strict=True))
    if len(lines) > most_lines:
        lines[most_lines // 2 : -1] = [("...", *[""] * (len(columns) - 1))]
    return list(columns), lines
