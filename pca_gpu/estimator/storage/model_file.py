"""The model file: a model's entries as an .npz of plain arrays, which are checked as they are read.

Every file that a release wrote must open, so each bound here leaves room for the worst rounding of any fit.
"""

import io
import json
import shutil
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, Any, TypeAlias
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import ArrayLike

from pca_gpu._util.atomic import replacing
from pca_gpu._util.paths import StorageOptions, StrPath, as_path, is_remote, located
from pca_gpu.core.arrays import Floats
from pca_gpu.core.model import ImportedModel, Model
from pca_gpu.core.moments import Moments
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.estimator.schema import Schema
from pca_gpu.estimator.storage.entries import ENTRIES, FORMAT, Entries, check_version, from_entries
from pca_gpu.fitting.held import HeldFit
from pca_gpu.fitting.state import Fit
from pca_gpu.sources.files.paths import format_of

ModelPlace: TypeAlias = StrPath | IO[bytes]

DTYPES = {"f": np.float64, "i": np.int64, "b": np.bool_, "U": np.str_}
# A reader without pca_gpu can tell from their absence that a model is plain.
LEFT_OUT_UNLESS_SET = ("normalize", "log1p", "clip", "feature_weight")
MAY_OVERFLOW = ("residual_shape", "moments_noise")  # estimates, which a sound fit can leave infinite
ORTHONORMAL_WITHIN = 1e-3  # float32 products leave about 1e-6
MOST_EXPLAINED = 1.1  # of the total variance, which the kept eigenvalues exceed only by their error
MOST_CANCELLED = 1e-5  # of a column's uncentred squares, by which float32 sums may leave its centred ones under zero


def write_model(entries: Entries, place: ModelPlace, storage_options: StorageOptions = None) -> None:
    parameters = {
        name: value
        for name, value in entries["parameters"].items()
        if name not in LEFT_OUT_UNLESS_SET or not (value is None or value is False)
    }
    arrays = {name: _as_array(name, value) for name, value in {**entries, "parameters": parameters}.items()}
    with _writing(_located(place, storage_options)) as file:
        np.savez(file, **arrays)


def read_model(
    place: ModelPlace, defaults: dict[str, Any], storage_options: StorageOptions = None
) -> tuple[Fit, Schema, dict[str, Any]]:
    """A file's fit, features and parameters. A ValueError says whether the file is foreign, newer or damaged."""
    place = _located(place, storage_options)
    path = "<file object>" if _is_open(place) else str(place)  # an open file's own name may hold credentials
    foreign = ValueError(
        f"{path} is not a pca_gpu model. In a command, the model comes before the data. Make one with PCA.save, or "
        "with: pca-gpu fit INPUT -o MODEL"
    )
    with _reading(place) as file:
        if file.read(2) != b"PK":
            raise foreign
        with _reporting_damage(path):
            archive = NpzFile(file, allow_pickle=False)
            version = _checked_version(archive)
        if version < 1:
            raise foreign
        check_version(version, path)
        with _reporting_damage(path):
            entries = _checked_entries(archive)
            _check_header(entries)
            fit, schema, parameters = from_entries(entries, defaults)
            _check_fit(fit, is_reordered=entries.get("reordered", False))
    return fit, schema, parameters


def _as_array(name: str, value: Any) -> Any:
    if name not in ENTRIES:
        return value.astype(str) if value.dtype.hasobject else value
    kind = ENTRIES[name][0]
    return json.dumps(value, default=_for_json) if kind == "json" else np.asarray(value, DTYPES[kind])


def _for_json(value: Any) -> object:
    """A value that JSON lacks, as one that it has. A random generator does not affect the result, and becomes None."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else float(value)


def _is_open(place: Any) -> bool:
    return hasattr(place, "read") or hasattr(place, "write")


def _located(place: Any, storage_options: StorageOptions) -> Any:
    if isinstance(place, io.TextIOBase):
        raise TypeError("A model is not text. Open its file with mode 'rb' or 'wb'.")
    return place if _is_open(place) else located(place, storage_options)


@contextmanager
def _writing(place: Any) -> Iterator[IO[bytes]]:
    """A file to write the model to. Nothing reaches the place until it is whole."""
    if _is_open(place):
        with TemporaryFile() as whole:
            yield whole
            whole.seek(0)
            shutil.copyfileobj(whole, place)
        return
    if format_of(as_path(place)) or format_of(as_path(place).resolve()):
        raise ValueError(f"{place} is named like a data file, but a model is saved as .npz. End its name with .npz.")
    with replacing(place) as temporary, temporary.open("wb") as file:
        yield file


def _reading(place: Any) -> IO[bytes]:
    """A file of our own, which can seek, and in which no request can fail."""
    if _is_open(place):
        return io.BytesIO(place.read())
    return io.BytesIO(place.read_bytes()) if is_remote(place) else as_path(place).open("rb")


@contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile has many ways to fail on bad bytes
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"The model file {path} is damaged or incomplete ({cause}). Copy or save it again.") from None


def _checked_version(file: NpzFile) -> int:
    """The format's version, once the checksums hold; or 0 if the file is not ours."""
    if str(file.get("format")) != FORMAT:
        return 0
    if file.zip and (broken := file.zip.testzip()):
        raise BadZipFile(f"{broken!r} fails its checksum")
    return int(file["version"])


def _checked_entries(file: NpzFile) -> Entries:
    """The entries of an open file. The numbered ones, which may not all fit in memory, are read when asked for."""
    n_features = _checked_entry("n_features", file["n_features"], {})
    sizes = {"d": n_features, "m": n_features * (2 if "fill" in file else 1)}
    named = {name: _checked_entry(name, file[name], sizes) for name in ENTRIES if name in file}
    return ChainMap(named, file)  # type: ignore[arg-type]


def _checked_entry(name: str, array: np.ndarray, sizes: dict[str, int]) -> Any:
    """The value of an array that has the kind and shape in `ENTRIES`. The first array with a named size sets it."""
    kind, *shape = ENTRIES[name]
    for size, found in zip(shape, array.shape, strict=False):
        if isinstance(size, str):
            sizes.setdefault(size, found)
    has_shape = shape == [...] or array.shape == tuple(sizes.get(size, size) for size in shape)
    if array.dtype.kind != ("U" if kind == "json" else kind) or not has_shape:
        raise ValueError(f"{name!r} has dtype {array.dtype} and shape {array.shape}")
    if kind == "f":
        require(~np.isnan(array), name, "not be NaN")
        require(name in MAY_OVERFLOW or np.isfinite(array), name, "be finite")
    if kind == "i":
        require(array >= 0, name, "not be negative")
    if kind == "json":
        return json.loads(array.item())
    if not shape:
        return array.item()
    return tuple(array.tolist()) if kind == "U" else np.asarray(array, DTYPES[kind])


def require(holds: ArrayLike, name: str, rule: str) -> None:
    if not np.all(holds):
        raise ValueError(f"{name!r} must {rule}")


def _check_header(entries: Entries) -> None:
    require(entries["n_features"] > 0, "n_features", "be positive")
    require(0 <= entries.get("resolution", 0) < 1, "resolution", "be between 0 and 1")
    require(0 < entries["tolerance"] < 1, "tolerance", "be between 0 and 1")
    require(0 <= entries["null_ratio"] < 1, "null_ratio", "be between 0 and 1")
    plan = entries["plan"]
    named = all(isinstance(plan[name], str) for name in ("device", "solver", "precision"))
    counted = all(isinstance(plan[name], int | float) and plan[name] >= 0 for name in ("passes", "memory"))
    require(named and counted and isinstance(plan["estimated_error"], int | float | None), "plan", "describe a fit")


def _check_fit(fit: Fit, is_reordered: bool) -> None:
    if fit.totals and fit.totals.joint:
        _check_moments(fit.totals.joint)
    if fit.options.preprocessing:
        _check_preprocessing(fit.options.preprocessing, bool(fit.options.standardize))
    if isinstance(fit, HeldFit):
        require(len(fit.weights) == fit.rows.n_rows, "held_weights", "have a weight for each row")
        require(fit.weights >= 0, "held_weights", "not be negative")
    if fit.is_solved:
        check_axes(fit.model)
    if fit.is_solved and not isinstance(fit.model, ImportedModel):
        _check_statistics(fit.model, is_reordered)


def check_axes(model: Model) -> None:
    """Check what must hold of any model, even one from `PCA.from_arrays`."""
    variances = model.explained_variance
    rank = np.count_nonzero(variances)
    require(variances[:rank] > 0, "explained_variance", "not be negative, and have any zeros last")
    require(model.scale is None or model.scale > 0, "scale", "be positive")
    require(_is_orthonormal(model.components[:rank]), "components", "be orthonormal rows")


def _check_statistics(model: Model, is_reordered: bool) -> None:
    variances = model.explained_variance
    for name in ("total_variance", "residual_variance", "variance", "pairwise_excess"):
        require(getattr(model, name) >= 0, name, "not be negative")
    require(is_reordered or model.is_falling, "explained_variance", "be in falling order")
    require(model.skipped_variance is None or model.skipped_variance > 0, "skipped_variance", "be positive")
    require(variances.sum() / MOST_EXPLAINED <= model.total_variance, "total_variance", "cover 'explained_variance'")
    require(
        model.residual_variance / MOST_EXPLAINED <= model.total_variance, "residual_variance", "be within the total"
    )
    require(model.residual_shape[0] >= 0, "residual_shape", "start with a sum of squares")
    require(model.feature_weight is None or model.feature_weight >= 0, "feature_weight", "not be negative")
    require(np.abs(model.mean_remainder) <= np.spacing(np.abs(model.mean)), "mean_remainder", "be only rounding")
    require(model.count > 1, "count", "be over 1")
    require(model.n_rows >= max(1, len(variances)), "n_rows", "be positive, and at least the number of components")


@np.errstate(over="ignore")
def _check_moments(moments: Moments) -> None:
    width = len(moments.origin)
    shapes = {"scatter": (width, width), "factor": (len(moments.spread), width), "diagonal": (width,)}
    require(moments.spread.shape == shapes.get(moments.form), "moments_spread", "have the shape of 'moments_form'")
    require(moments.n_rows > 0, "moments_n_rows", "be positive")
    require(moments.count > 0, "moments_count", "be positive")
    if moments.form != "factor":
        squares = moments.spread.diagonal() if moments.form == "scatter" else moments.spread
        raw_squares = moments.count * moments.mean**2
        rounding = MOST_CANCELLED * raw_squares + np.abs(moments.noise)
        require(squares >= -rounding, "moments_spread", "have no negative sums of squares")


def _check_preprocessing(steps: Preprocessing, standardizes: bool) -> None:
    """Refuse a step without its statistics, which would be skipped and leave the scores wrong."""
    learned = steps.learned
    is_pearson = steps.normalize == "pearson"
    if steps.normalize == "total":
        require((learned.total or 0) > 0, "steps_total", "be positive")
    if is_pearson:
        require(learned.shares is not None and learned.shares >= 0, "steps_shares", "be there, and not negative")
        require((learned.limit or 0) > 0, "steps_limit", "be positive")
    if steps.clip is not None and (standardizes or not is_pearson):
        are_ordered = learned.low is not None and learned.high is not None and learned.low <= learned.high
        require(are_ordered, "steps_low", "be there, and not over 'steps_high'")


@np.errstate(all="ignore")
def _is_orthonormal(rows: Floats) -> bool:
    """Whether ``rows @ rows.T`` leaves a random vector as it is. Forming that matrix could take longer than the fit."""
    probe = np.random.default_rng(0).standard_normal(len(rows))
    return np.allclose(rows @ (probe @ rows), probe, rtol=0, atol=ORTHONORMAL_WITHIN)
