"""A model as named entries of plain values, and back. docs/reference/model-file.md describes each entry.

Every later release must open what this one writes, so the names are spelled out here, and stay as they are even if a
field that holds one is renamed. To add an entry, give it a line in `ENTRIES`, write it in `to_entries`, and read it
with `get` in `from_entries`, since earlier models lack it.
"""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from pca_gpu import __version__
from pca_gpu.analysis.diagnostics import variation_of
from pca_gpu.core.accuracy import Accuracy
from pca_gpu.core.arrays import Matrix, to_host
from pca_gpu.core.grid import Coordinate, Grid
from pca_gpu.core.model import ImportedModel, Model
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import Options, PerFeature, checked_options
from pca_gpu.core.pairs import Pairs
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.core.totals import Totals
from pca_gpu.core.variation import RowSample, Variation
from pca_gpu.estimator.schema import Schema, along_axes, is_along_axes, with_scaling
from pca_gpu.fitting.held import UNSOLVED, HeldFit, room_for
from pca_gpu.fitting.state import Fit
from pca_gpu.sources.memory.array import canonical, check_matrix
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.row_store import HeldRows

# Each value is a number, text, a tuple of texts, a NumPy array, or a dictionary that a file holds as JSON.
Entries: TypeAlias = Mapping[str, Any]

FORMAT = "pca_gpu"
VERSION = 3

# For each entry, its kind and its shape. The kinds are NumPy's, and "json". A size that has a name, such as the k
# components, the d features or the m columns of the moments, is the same in all entries.
MODEL = {
    "components": ("f", "k", "d"),
    "explained_variance": ("f", "k"),
    "total_variance": ("f",),
    "residual_variance": ("f",),
    "residual_shape": ("f", 2),
    "mean": ("f", "d"),
    "mean_remainder": ("f", "d"),
    "variance": ("f", "d"),
    "centered": ("b",),
    "n_rows": ("i",),
    "count": ("f",),
}
MODEL_OPTIONAL = {"scale": ("f", "d"), "feature_weight": ("f", "d"), "skipped_variance": ("f", "skipped")}
COUNTS = {"n_dropped": ("i",), "n_filled": ("i",)}
STEPS = {"total": ("f",), "shares": ("f", "d"), "limit": ("f",), "low": ("f", "d"), "high": ("f", "d")}
MOMENTS = {
    "n_rows": ("i",),
    "count": ("f",),
    "origin": ("f", "m"),
    "offset": ("f", "m"),
    "noise": ("f", "m"),
    "form": ("U",),
    "spread": ("f", ...),  # its shape depends on the form
}
MOMENTS_OPTIONAL = {"rounding": ("f", 3, "m"), "shared_errors": ("f", "directions", "m")}
PAIRS = {
    "n_rows": ("i",),
    "count": ("f",),
    "origin": ("f", "d"),
    **dict.fromkeys(("counts", "means", "squares", "products"), ("f", "d", "d")),
}
VARIATION = {
    **dict.fromkeys(("means", "excess", "errors"), ("f", 2, "counts")),
    "weight": ("f",),
    "is_calibrated": ("b",),
}
SCHEMA_OPTIONAL = {
    "feature_names": ("U", "d"),
    "numbered_columns": ("U", "d"),
    "vector_column": ("U",),
    "mapped_from": ("U", "inputs"),
    "weight_column": ("U",),
}
ENTRIES: dict[str, tuple[Any, ...]] = {
    "format": ("U",),
    "version": ("i",),
    "written_by": ("U",),
    "parameters": ("json",),
    "plan": ("json",),
    "tolerance": ("f",),
    "null_ratio": ("f",),
    "resolution": ("f",),
    "n_features": ("i",),
    **SCHEMA_OPTIONAL,
    "unused_columns": ("U", "unused"),
    "passed_over": ("U", "passed"),
    "na_values": ("U", "words"),
    "dataset": ("U",),
    "read_options": ("json",),
    "grid": ("json",),
    **COUNTS,
    "empty": ("b", "d"),
    **MODEL,
    **MODEL_OPTIONAL,
    "pairwise_excess": ("f",),
    "reordered": ("b",),
    "imported": ("b",),
    **{f"variation_{name}": form for name, form in VARIATION.items()},
    **{f"steps_{name}": form for name, form in STEPS.items()},
    **{f"moments_{name}": form for name, form in (MOMENTS | MOMENTS_OPTIONAL).items()},
    "moments_precision": ("U",),
    "moments_missing": ("U",),
    "fill": ("f", "d"),
    **{f"pairs_{name}": form for name, form in PAIRS.items()},
    "held_weights": ("f", "held"),
    "held_count": ("f",),
    "held_sparse": ("b", "chunks"),
}  # The numbered entries, "grid_0" and "chunk_0_values" for example, are arrays of any dtype.

IMPORTED = ("components", "explained_variance", "mean")
PLAN = ("device", "solver", "precision", "passes", "memory", "estimated_error", "compiled")
OWN_READ_ENTRIES = ("na_values", "dataset")  # the other options of `read` share one entry
CHUNK_PARTS = ("values", "indices", "indptr")  # a dense chunk has only the first
# The parameters that shape the solution. Changing one on a fitted model has no effect until it is fitted again.
SOLVED_WITH = ("n_components", "min_eigenvalue", "standardize", "scale_ddof", "feature_weight", "center")
RUN_WITH = ("missing", "svd_solver", "matmul_precision", "device", "memory_limit", "progress", "tol")


def to_entries(given: Fit, schema: Schema, parameters: Mapping[str, Any], rows: bool = False) -> dict[str, Any]:
    """The entries of a fit, with its solution if it has one. Without `rows`, they tell no more than moments do."""
    fit = given if rows and isinstance(given, HeldFit) and not given.earlier else given.without_rows()
    if given.can_go_on and not fit.can_go_on:
        warnings.warn(
            "partial_fit cannot go on from this file or pickle, since within memory_limit only the rows themselves "
            "would allow that. Use save with rows=True to store them, or drop_moments() if it only has to score.",
            stacklevel=3,
        )
    with suppress(ValueError):  # the sampled rows are not stored, and only a model can measure them for the limits
        _ = given.model
    model = given.model if given.is_solved or not fit.can_go_on else None
    held = {}
    if isinstance(fit, HeldFit):
        held = _held_entries(fit)
        fit = replace(fit.earlier, options=fit.options) if fit.earlier else fit
    counted = model or fit.totals or Totals()
    plan = (model or fit).plan
    variation = model and variation_of(model, fit.options, fit.accuracy)
    entries = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": __version__,
        **_schema_entries(schema),
        **(_model_entries(model) if model else _fields(counted, COUNTS)),
        "empty": counted.empty,
        **(_fields(variation, VARIATION, "variation_") if variation else {}),
        **_fields((fit.options.preprocessing or Preprocessing()).learned, STEPS, "steps_"),
        **(_totals_entries(fit.totals.moved(to_host).in_pairs()) if fit.totals else {}),
        **held,
        **_fields(fit.accuracy, ("tolerance", "null_ratio", "resolution")),
        "plan": _fields(plan, PLAN) | {"precision": str(plan.precision)},
        # Last, so that a file whose directory was cut short lacks an entry that is required.
        "parameters": {name: _parameter_entry(value) for name, value in parameters.items()},
    }
    return {name: value for name, value in entries.items() if value is not None}


def from_entries(entries: Entries, defaults: dict[str, Any]) -> tuple[Fit, Schema, dict[str, Any]]:
    """The fit, its features, and the parameters that it was made with, of which `defaults` gives any not stored."""
    schema = _stored_schema(entries)
    parameters = defaults | {name: _stored_parameter(value, schema) for name, value in entries["parameters"].items()}
    options = checked_options(parameters)
    accuracy = Accuracy(entries["tolerance"], entries["null_ratio"], entries.get("resolution", 0.0))
    if entries.get("imported"):
        imported = ImportedModel(**_required(entries, IMPORTED), scale=entries.get("scale"))
        return Fit.solved(imported, None, options, accuracy), schema, parameters

    options = _with_learned_steps(with_scaling(options, parameters, schema), entries)
    plan = _stored_plan(entries["plan"])
    counts: dict[str, Any] = _required(entries, COUNTS) | {"empty": entries.get("empty")}
    variations = (Variation(**_required(entries, VARIATION, "variation_")),) if "variation_means" in entries else ()
    is_solved = any(name in entries for name in MODEL)
    # More rows end a calibration, and bring back the components that a selection has skipped.
    lasting = () if "skipped_variance" in entries else variations
    for_more_rows = RowSample(measured=tuple(replace(variation, is_calibrated=False) for variation in lasting))
    totals = _stored_totals(entries, counts | {"sample": for_more_rows})
    has_totals = totals.joint or totals.pairs or not is_solved
    fit = Fit(totals if has_totals else None, options, accuracy, plan, schema.n_features)
    if "held_weights" in entries:
        has_earlier = totals.n_rows or (totals.n_dropped and not is_solved)
        fit = _stored_rows(entries, options, replace(fit, plan=UNSOLVED) if has_earlier else None)
    if is_solved:
        model = Model(
            **_required(entries, MODEL),
            **_optional(entries, MODEL_OPTIONAL),
            **counts,
            preprocessing=options.preprocessing,
            plan=plan,
            pairwise_excess=entries.get("pairwise_excess", 0.0),
            sample=RowSample(measured=variations),
        )
        fit = fit.with_model(model, _options_of(model, options))
    return fit, schema, parameters


def fitted_parameters(options: Options, names: Iterable[str] = (*SOLVED_WITH, *RUN_WITH)) -> dict[str, Any]:
    """The parameters of `PCA` that gave these options: those that are named, and those of the preprocessing."""
    return _fields(options, names) | (options.preprocessing or Preprocessing()).parameters


def check_version(version: int, holder: str) -> None:
    if version > VERSION:
        raise ValueError(
            f"{holder} is a version {version} model, but pca_gpu {__version__} reads up to version {VERSION}. "
            "Upgrade pca_gpu."
        )


def _parameter_entry(value: Any) -> Any:
    if isinstance(value, PerFeature):
        value = value.values if value.stated_as is None else value.stated_as
    # The coordinates are those of the model's grid, which has its own entries.
    return {"dims": value["dims"], "values": value["values"]} if is_along_axes(value) else value


def _stored_parameter(stored: Any, schema: Schema) -> Any:
    if schema.axes and is_along_axes(stored):
        return along_axes(schema.axes, stored["dims"], stored["values"])
    return stored


def _fields(holder: object, names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    return {prefix + name: getattr(holder, name) for name in names}


def _required(entries: Entries, names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    return {name: entries[prefix + name] for name in names}


def _optional(entries: Entries, names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    return {name: entries.get(prefix + name) for name in names}


def _schema_entries(schema: Schema) -> dict[str, Any]:
    read_options = schema.read_options.stated
    return {
        **_fields(schema, ("n_features", "unused_columns", *SCHEMA_OPTIONAL)),
        "passed_over": schema.passed_over or None,
        **{name: read_options.pop(name, None) for name in OWN_READ_ENTRIES},
        "read_options": read_options or None,
        **(_grid_entries(schema.axes) if schema.axes else {}),
    }


def _stored_schema(entries: Entries) -> Schema:
    stated = entries.get("read_options", {}) | {name: entries[name] for name in OWN_READ_ENTRIES if name in entries}
    options: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in stated.items()}
    return Schema(
        **_required(entries, ("n_features", "unused_columns")),
        **_optional(entries, SCHEMA_OPTIONAL),
        passed_over=entries.get("passed_over", ()),
        read_options=ReadOptions(**options),
        axes=_stored_grid(entries) if "grid" in entries else None,
    )


def _grid_entries(grid: Grid) -> dict[str, Any]:
    description = {
        **_fields(grid, ("dims", "shape", "name", "attrs", "axes", "n_whole_axes", "is_matrix", "level")),
        "labelled": grid.is_labelled,
        "coords": [{"name": name, "dims": coord.dims, "attrs": coord.attrs} for name, coord in grid.coords.items()],
    }
    return {"grid": description} | {f"grid_{number}": coord.values for number, coord in enumerate(grid.coords.values())}


def _stored_grid(entries: Entries) -> Grid:
    description = entries["grid"]
    sizes = dict(zip(description["dims"], description["shape"], strict=True))
    coords = {}
    for number, coord in enumerate(description["coords"]):
        values = entries[f"grid_{number}"].reshape([sizes[dim] for dim in coord["dims"]])
        coords[coord["name"]] = Coordinate(tuple(coord["dims"]), values, coord["attrs"])
    grid = Grid(
        dims=tuple(sizes),
        shape=tuple(sizes.values()),
        coords=coords,
        is_labelled=description["labelled"],
        axes=tuple(description["axes"]),
        is_matrix=description.get("is_matrix", False),
        level=description.get("level"),
        **_required(description, ("name", "attrs", "n_whole_axes")),
    )
    if grid.size != entries["n_features"] or len(set(grid.axes) & set(range(grid.n_whole_axes))) != len(grid.dims):
        raise ValueError("its grid does not fit its features")
    return grid


def _model_entries(model: Model) -> dict[str, Any]:
    if isinstance(model, ImportedModel):
        return _fields(model, (*IMPORTED, "scale")) | {"imported": True}
    return _fields(model, MODEL | MODEL_OPTIONAL | COUNTS) | {
        "pairwise_excess": model.pairwise_excess or None,
        "reordered": None if model.is_falling else True,
    }


def _stored_plan(stored: Entries) -> Plan:
    return Plan(**_required({"compiled": False, **stored, "precision": Precision(stored["precision"])}, PLAN))


def _with_learned_steps(options: Options, entries: Entries) -> Options:
    if options.preprocessing is None:
        return options
    learned = _optional(entries, STEPS, "steps_")
    divisors = None if learned["low"] is None else entries.get("scale")
    return replace(options, preprocessing=options.preprocessing.knowing(**learned, divisors=divisors))


def _options_of(model: Model, stated: Options) -> Options:
    """The options that gave `model`. Release 0.1.0 stored any that were set after the fit in their place."""
    options = replace(
        stated, standardize=model.scale is not None and (stated.standardize or True), center=model.centered
    )
    n_kept = len(model.components)
    if stated.fixed_count not in (None, n_kept) and stated.min_eigenvalue is None:
        return replace(options, n_components=n_kept)
    return options


def _totals_entries(totals: Totals) -> dict[str, Any]:
    entries = {"moments_missing": None if totals.empty is None else totals.missing, "fill": totals.fill}
    if totals.pairs:
        entries |= _fields(totals.pairs, PAIRS, "pairs_")
    if totals.joint:
        entries |= _fields(totals.joint, MOMENTS | MOMENTS_OPTIONAL, "moments_")
        entries["moments_precision"] = str(totals.joint.precision)
    return entries


def _stored_totals(entries: Entries, counts: dict[str, Any]) -> Totals:
    pairs = Pairs(**_required(entries, PAIRS, "pairs_")) if "pairs_counts" in entries else None
    totals = Totals(pairs=pairs, missing=entries.get("moments_missing", "mean"), **counts)
    if "moments_spread" not in entries:
        return totals
    moments = Moments(
        **_required(entries, MOMENTS, "moments_"),
        **_optional(entries, MOMENTS_OPTIONAL, "moments_"),
        precision=Precision(entries.get("moments_precision", "float64")),
    )
    return replace(totals, joint=moments, fill=entries.get("fill"))


def _held_entries(fit: HeldFit) -> dict[str, Any]:
    """The entries of held rows. Chunks that are on disk stay there until they are written."""
    chunks = fit.rows.chunks
    entries = {
        "held_weights": fit.weights,
        "held_count": fit.counted_weight,
        "held_sparse": np.array([chunk.is_sparse for chunk in chunks], bool),
    }
    for number, chunk in enumerate(chunks):
        entries |= {f"chunk_{number}_{part}": array for part, array in zip(CHUNK_PARTS, chunk.arrays, strict=False)}
    return entries


def _stored_rows(entries: Entries, options: Options, earlier: Fit | None) -> HeldFit:
    """The fit that holds the stored rows. They come in a chunk at a time, so they may be larger than memory."""
    n_features = entries["n_features"]

    def chunk(number: int, is_sparse: bool) -> Matrix:
        rows = entries[f"chunk_{number}_values"]
        if is_sparse:
            starts = entries[f"chunk_{number}_indptr"]
            rows = csr_array((rows, entries[f"chunk_{number}_indices"], starts), (len(starts) - 1, n_features))
            rows.check_format()
            rows = canonical(rows)
        check_matrix(rows.shape, rows.dtype)
        if rows.shape[1] != n_features:
            raise ValueError(f"chunk {number} does not have n_features columns")
        return rows

    chunks = (chunk(*each) for each in enumerate(entries["held_sparse"]))
    rows = HeldRows(n_features, room_for(options.memory_limit)).extended(chunks)
    return HeldFit.of(rows, entries["held_weights"], entries["held_count"], options, earlier)
