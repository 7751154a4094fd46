"""What a model says about itself, for people and as JSON."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from pca_gpu.analysis import wording
from pca_gpu.analysis.remarks import cautions
from pca_gpu.cli.terminal import in_options, say, show_facts, show_table, until_closed
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import view_of

MOST_COMPONENTS = 30  # lines of the table, so that the summary fits a screen


def remarks(pca: Core) -> list[str]:
    return [in_options(remark) for remark in cautions(view_of(pca))]


def show_json(pca: Core, **more: Any) -> None:
    plan = pca.plan_
    view = view_of(pca)
    is_fitted = hasattr(pca, "n_samples_")  # and not made from arrays
    summary = {
        "n_samples": pca.n_samples_ if is_fitted else None,
        "n_features": pca.n_features_in_,
        "n_components": pca.n_components_,
        "feature_names": view.schema.feature_names,
        "vector_column": view.schema.vector_column,
        "unused_columns": pca.unused_columns_,
        "empty_columns": pca.empty_columns_,
        "n_rows_dropped": int(pca.n_rows_dropped_) if is_fitted else None,
        "n_cells_filled": int(pca.n_cells_filled_) if is_fitted else None,
        "standardize": pca.scale_ is not None,
        "normalize": pca.normalize,
        "log1p": pca.log1p,
        "clip": pca.clip,
        "steps": wording.steps(view),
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
    view = view_of(pca)
    show_facts([*wording.data_facts(view), *(("Note", note) for note in notes)])
    say()
    show_table(*wording.variance_table(view.model, MOST_COMPONENTS))
    if hasattr(pca, "n_samples_"):
        facts = wording.method_facts(view.model)
        if seconds is not None:
            n_read = view.model.n_rows + view.model.n_dropped
            facts.append(("Time", f"{seconds:.2f} s, {n_read / seconds:,.0f} rows/s"))
        say()
        show_facts(facts)
    for remark in remarks(pca):
        say()
        say(remark)
