"""What a model says about itself, for people and as JSON."""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from pca_gpu.analysis.remarks import lowered_variances, shrunken_scores, steps_in_words
from pca_gpu.cli.terminal import in_options, say, show_facts, show_table, until_closed
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import view_of

MOST_COMPONENTS = 30  # lines of the table, so that the summary fits a screen
MOST_NAMES = 8
MOST_UNUSED_NAMES = 40  # more, because a feature that was left out by mistake should be noticed


def show_json(pca: Core, **more: Any) -> None:
    plan = pca.plan_
    schema = view_of(pca).schema
    is_fitted = _knows_its_rows(pca)
    summary = {
        "n_samples": pca.n_samples_ if is_fitted else None,
        "n_features": pca.n_features_in_,
        "n_components": pca.n_components_,
        "feature_names": schema.feature_names,
        "vector_column": schema.vector_column,
        "unused_columns": pca.unused_columns_,
        "empty_columns": pca.empty_columns_,
        "n_rows_dropped": int(pca.n_rows_dropped_) if is_fitted else None,
        "n_cells_filled": int(pca.n_cells_filled_) if is_fitted else None,
        "standardize": pca.scale_ is not None,
        "normalize": pca.normalize,
        "log1p": pca.log1p,
        "clip": pca.clip,
        "steps": _steps(pca),
        "whiten": pca.whiten,
        "explained_variance": pca.explained_variance_.tolist(),
        "explained_variance_ratio": pca.explained_variance_ratio_.tolist() if is_fitted else None,
        "device": plan.device,
        "solver": plan.solver,
        "precision": plan.precision,
        "passes": plan.passes,
        "estimated_error": plan.estimated_error,
    }
    with until_closed(sys.stdout):
        print(json.dumps(summary | more, indent=2))


def show_summary(pca: Core, notes: Sequence[str] = (), seconds: float | None = None) -> None:
    show_facts([*_data_facts(pca), *(("Note", note) for note in notes)])
    say()
    _show_variances(pca)
    if not _knows_its_rows(pca):
        return
    say()
    plan = pca.plan_
    facts = [
        ("Device", plan.device),
        ("Solver", f"{plan.solver}, {plan.precision} products, {_counted(plan.passes, 'pass', 'passes')}"),
    ]
    if seconds is not None:
        n_read = view_of(pca).model.n_rows + pca.n_rows_dropped_
        facts.append(("Time", f"{seconds:.2f} s, {n_read / seconds:,.0f} rows/s"))
    show_facts(facts)


def _knows_its_rows(pca: Core) -> bool:
    return hasattr(pca, "n_samples_")


def _rows(pca: Core) -> str:
    if not _knows_its_rows(pca):
        return "not known, as the model was made from arrays"
    n_rows = view_of(pca).model.n_rows
    rows = f"{n_rows:,} used"
    if pca.n_samples_ != n_rows:
        rows += f", of total weight {pca.n_samples_:,.10g}"
    if pca.n_rows_dropped_:
        rows += f", {pca.n_rows_dropped_:,} left out for missing values"
    if pca.n_cells_filled_:
        how = "estimated by EM" if pca.plan_.solver == "em" else "filled with the column's mean"
        rows += f", {_counted(pca.n_cells_filled_, 'missing cell', 'missing cells')} {how}"
    return rows


def _data_facts(pca: Core) -> Iterator[tuple[str, str]]:
    schema = view_of(pca).schema
    yield "Rows", _rows(pca)
    for check in (lowered_variances, shrunken_scores) if _knows_its_rows(pca) else ():
        if remark := check(view_of(pca)):
            yield "Note", in_options(remark)
    features = f"{pca.n_features_in_:,}"
    if schema.vector_column is not None:
        features += f", the vectors in {schema.vector_column}"
    elif schema.grid and len(schema.grid.dims) > 1:
        features += f", on a grid of {schema.grid}"
    elif schema.feature_names:
        features += f": {_some(schema.feature_names)}"
    yield "Features", features
    if schema.unused_columns:
        yield "Not used", _some(schema.unused_columns, MOST_UNUSED_NAMES)
    if empty := pca.empty_columns_:
        yield "Empty", f"{len(empty):,} left out: {_some([str(column) for column in empty])}"
    yield "Scaling", ", ".join(_steps(pca) + ["whitened scores"] * pca.whiten) or "none"


def _steps(pca: Core) -> list[str]:
    view = view_of(pca)
    return steps_in_words(view.model, view.fit_options)


def _show_variances(pca: Core) -> None:
    columns = {
        "Component": [f"PC{number + 1}" for number in range(pca.n_components_)],
        "Variance": [_variance(variance) for variance in pca.explained_variance_],
    }
    if _knows_its_rows(pca):
        columns["Share"] = [f"{ratio:.2%}" for ratio in pca.explained_variance_ratio_]
        columns["Cumulative"] = [f"{total:.2%}" for total in accumulate(pca.explained_variance_ratio_)]
    rows = list(zip(*columns.values(), strict=True))
    if len(rows) > MOST_COMPONENTS:
        rows[MOST_COMPONENTS // 2 : -1] = [("...",)]
    show_table(list(columns), rows)


def _variance(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.01 <= value < 1e7 else f"{value:.3e}"


def _some(names: Sequence[str], most: int = MOST_NAMES) -> str:
    shown = ", ".join(name or "(unnamed)" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
