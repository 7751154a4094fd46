"""The pickles of releases 0.1.0 and 0.2.0, which name internal classes, turned into a model's entries.

Each old name that has gone gets a stand-in, which only keeps what the pickle gives it. A class that still has its old
name serves as well, whatever its fields are now, because unpickling fills its `__dict__` without running its code. So
such a class must have no slots and no `__setstate__`; to give it those, rename it.

This module describes those releases, and imports nothing of today's, so that `import pca_gpu` can afford it.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

# Classes that were pickled as their attributes.
RECORDS = (
    "options.Accuracy", "options.Options", "schema.Schema", "state.Fit", "totals.Totals",
    "core.accuracy.Accuracy", "core.grid.Coordinate", "core.grid.Grid", "core.options.Options",
    "core.options.PerFeature", "core.pairs.Pairs", "core.preprocessing.Learned", "core.preprocessing.Preprocessing",
    "core.totals.Totals", "estimator.grid_values.GridValues", "estimator.schema.Schema", "fitting.held.HeldFit",
    "fitting.state.Fit", "sources.held.Chunk",
)  # fmt: skip
# What was pickled as a call. Today's code must not answer to these names, except as `Model.__new__` does.
CALLS = {
    **dict.fromkeys(("model.Model", "core.model.Model", "core.imported.ImportedModel"), lambda *fields: fields),
    "fitting.batches.Batches": lambda fit: fit,
    "sources.held._unpickled": lambda n_features, room, chunks: chunks,
}
# Values that users may have pickled by themselves, and where each class is today.
PUBLIC = {
    "moments.Moments": "pca_gpu:Moments",
    "core.moments.Moments": "pca_gpu:Moments",
    "core.pairs.PairwiseMoments": "pca_gpu.core.pairs:PairwiseMoments",
    "planning.Plan": "pca_gpu.core.plan:Plan",
    "core.plan.Plan": "pca_gpu.core.plan:Plan",
    "core.precision.Precision": "pca_gpu.core.precision:Precision",
    "diagnostics.limits.Limits": "pca_gpu.analysis.diagnostics.limits:Limits",
    "analysis.diagnostics.limits.Limits": "pca_gpu.analysis.diagnostics.limits:Limits",
    "estimator.rotated.Varimax": "pca_gpu.estimator.analysis:Varimax",
}

# The fields of a model, in the order in which a pickle gives them. Release 0.1.0 ends at "plan".
MODEL = (
    "components", "explained_variance", "total_variance", "residual_variance", "residual_shape", "mean",
    "mean_remainder", "variance", "scale", "centered", "n_rows", "count", "n_dropped", "n_filled", "plan",
    "feature_weight", "empty", "skipped_variance", "preprocessing", "pairwise_excess",
)  # fmt: skip
IMPORTED = ("components", "explained_variance", "mean", "scale")


class OldModules:
    """The last resort of an import, which gives a module for each old name that has none today."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("pca_gpu."):
            return None
        is_old = any(f"pca_gpu.{old}".startswith(f"{name}.") for old in (*RECORDS, *CALLS, *PUBLIC))
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        import_module("pca_gpu.estimator.scikit")  # which calls `offer_old_names`


def offer_old_names() -> None:
    """Put stand-ins under the old names that are free. A pickle imports `PCA` before it asks for the others."""
    records = {old: type(old.rpartition(".")[2], (), {}) for old in RECORDS}
    public = {old: resolve_name(today) for old, today in PUBLIC.items()}
    for old, stand_in in (records | CALLS | public).items():
        module, _, name = f"pca_gpu.{old}".rpartition(".")
        vars(sys.modules.get(module) or import_module(module)).setdefault(name, stand_in)


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a pickled `PCA` of any release, as this release pickles it."""
    state = {name: _parameter(value) for name, value in state.items() if name != "_skips_components"}
    if fit := state.pop("_batches", None) or state.pop("_fit", None):
        entries = _schema_entries(vars(state.pop("_schema"))) | _fit_entries(vars(fit))
        state["_entries"] = {name: value for name, value in entries.items() if value is not None}
    return state


def _parameter(value: Any) -> Any:
    if not type(value).__module__.startswith("pca_gpu."):
        return value
    fields = vars(value)
    if "stated_as" in fields:
        return fields["values"] if fields["stated_as"] is None else _parameter(fields["stated_as"])
    if "dims" in fields:
        coords = {dim: vars(coord)["values"] for dim, coord in fields["coords"].items()}
        return {"dims": list(fields["dims"]), "values": fields["values"], "coords": coords}
    return value


def _fit_entries(fit: dict[str, Any]) -> dict[str, Any]:
    options = dict(vars(fit["options"]))
    steps = dict(vars(options.pop("preprocessing", None) or SimpleNamespace(learned=None)))
    learned = steps.pop("learned")
    entries = {
        "version": 2,
        "parameters": {name: _parameter(value) for name, value in (options | steps).items()},
        "n_dropped": 0,
        "n_filled": 0,
        "plan": fit["plan"],
        **vars(fit["accuracy"]),
        **_prefixed("steps_", learned),
        **(_totals_entries(vars(fit["totals"])) if fit["totals"] else {}),
        **(_held_entries(fit["rows"], fit["weights"], fit["counted_weight"]) if "rows" in fit else {}),
    }
    entries["parameters"]["random_state"] = options["seed"]
    model = fit.get("model", ())  # batches have none until a result is read
    entries["imported"] = len(model) == len(IMPORTED)
    entries |= zip(IMPORTED if entries["imported"] else MODEL, model, strict=False)
    return entries | {"plan": vars(entries["plan"])}


def _totals_entries(totals: dict[str, Any]) -> dict[str, Any]:
    return {
        **{name: totals.get(name) for name in ("fill", "n_dropped", "n_filled", "empty")},
        "moments_missing": totals.get("missing"),
        **_prefixed("moments_", totals["joint"]),
        **_prefixed("pairs_", totals.get("pairs")),
    }


def _held_entries(chunks: Iterable[Any], weights: Any, count: float) -> dict[str, Any]:
    arrays = [vars(chunk)["arrays"] for chunk in chunks]
    entries = {"held_weights": weights, "held_count": count, "held_sparse": [len(parts) > 1 for parts in arrays]}
    for number, parts in enumerate(arrays):
        entries |= zip((f"chunk_{number}_{part}" for part in ("values", "indices", "indptr")), parts, strict=False)
    return entries


def _schema_entries(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("grid") is None:
        return schema
    grid = vars(schema["grid"])
    coords = [vars(coord) | {"name": name} for name, coord in grid["coords"].items()]
    values = {f"grid_{number}": coord["values"] for number, coord in enumerate(coords)}
    return schema | values | {"grid": grid | {"labelled": grid["is_labelled"], "coords": coords}}


def _prefixed(prefix: str, record: Any) -> dict[str, Any]:
    return {} if record is None else {prefix + name: value for name, value in vars(record).items()}
