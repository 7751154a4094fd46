"""Which feature is which: the one description of an input's features, and the one match between two of them.

Labels are names, as of columns, genes and variants, or the coordinates of a grid. Features are taken by position only
where one side has no labels.
"""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from pca_gpu.core.grid import Coordinate, Grid
from pca_gpu.core.units import are_same_units

Places = NDArray[np.intp]

ABSENT = -1  # the place of a feature that an input lacks
MOST_NAMES = 5  # of each kind in a message, as in scikit-learn
PIXELS = "pixel_type"  # the attribute of an image's grid that gives its depth, and so the scale of its values
COLOURS = "pixel_colours"  # the attribute that says what its channels mean, such as RGB or CMYK
# What xarray, Dask and our own NetCDF output call an array that has no name.
_NO_NAME = re.compile(r"__xarray_dataarray_variable__|.+-[0-9a-f]{32}|values|")


@dataclass(frozen=True)
class Features:
    """What a model or an input knows of its features. A grid holds their coordinates, variable and units."""

    count: int
    names: tuple[str, ...] | None = None
    grid: Grid | None = None

    def names_beside(self, other: "Features") -> tuple[str, ...] | None:
        """The features' names or, if only `other` has any, their coordinates as those names would spell them."""
        if self.names or not (other.names and self.grid and self.grid.is_labelled):
            return self.names
        if not set(other.names).isdisjoint(self.grid.labels):
            return self.grid.labels
        coord = self.grid.coords.get(self.grid.dims[0]) if len(self.grid.dims) == 1 else None
        return _spelled(coord, other.names) if coord else None

    def places_in(self, given: "Features") -> Places | None:
        """Where each feature is among the given ones, or None if they are to be taken as they come.

        A name that is not there is `ABSENT`. Another grid is a ValueError, which gives the reason.
        """
        names = self.names_beside(given)
        given_names = given.names_beside(self)
        if names and given_names:
            return None if names == given_names else places_of(names, given_names)
        return _cell_order(self.grid, given.grid) if self.grid and given.grid else None

    def check_same(self, given: "Features") -> None:
        """Refuse features that are not these in this order, in scikit-learn's words, which pipelines filter by."""
        names = self.names_beside(given)
        given_names = given.names_beside(self)
        if names and given_names and names != given_names:
            raise ValueError(mismatch(names, given_names))
        try:
            if given.grid is not self.grid and self.places_in(given) is not None:
                raise ValueError("its coordinates are in another order")
        except ValueError as reason:
            raise ValueError(f"That is not on the model's grid: {reason}. Put it on that grid first.") from None
        if given.count != self.count:
            raise ValueError(f"X has {given.count} features, but PCA is expecting {self.count} features as input.")
        if names and not given_names:
            warnings.warn("X does not have valid feature names, but PCA was fitted with feature names", stacklevel=6)
        if given_names and not names:
            warnings.warn("X has feature names, but PCA was fitted without feature names", stacklevel=6)


def places_of(wanted: Sequence[str], given: Sequence[str], kind: str = "features") -> Places:
    """The place of each wanted name among the given ones, or `ABSENT`."""
    places = {name: place for place, name in enumerate(given)}
    if len(places) < len(given) or len(set(wanted)) < len(wanted):
        counts = Counter(given) | Counter(wanted)
        if repeated := [name for name in dict.fromkeys(wanted) if counts[name] > 1]:
            raise ValueError(
                f"Several {kind} are named {_some(repeated)}, so they cannot be matched to the model's. "
                "Give each a name of its own, or keep them in the order of the fit."
            )
    return np.array([places.get(name, ABSENT) for name in wanted], np.intp)


@dataclass(frozen=True)
class Absence:
    """What it means that an input lacks some of a model's genes or variants."""

    kind: str  # such as "genes that the model uses"
    effect: str  # on the results
    remedy: str  # for when too many are absent
    most_share: float

    def finding(self, label: str, names: Sequence[str], is_absent: NDArray[np.bool_]) -> str | None:
        """The warning to give if any are absent. Too many are a ValueError."""
        absent = list(compress(names, is_absent))
        lacks = f"{label} lacks {len(absent):,} of the {len(names):,} {self.kind}, such as {_some(absent)}."
        if len(absent) > self.most_share * len(names):
            raise ValueError(f"{lacks} {self.remedy}")
        return f"{lacks} {self.effect}" if absent else None


def check_same_quantity(grid: Grid, label: str, wanted: Grid, owner: str, *, may_be_renamed: bool = False) -> None:
    """Refuse values that are evidently of another kind than `owner` has, however well their axes match."""
    are_named = not any(_NO_NAME.fullmatch(name or "") for name in (grid.name, wanted.name))
    if are_named and grid.name != wanted.name:
        finding = f"{label} holds the variable {grid.name!r}, but {owner} holds {wanted.name!r}."
        if not may_be_renamed:
            raise ValueError(
                f"{finding} Use one variable at a time. If these are the same quantity, give them one name. "
                "A model also takes a file's variable if you ask for it with `dataset` (--dataset)."
            )
        warnings.warn(f"{finding} If these are the same quantity, rename it to silence this.", stacklevel=2)
    if grid.level and wanted.level and grid.level != wanted.level:
        warnings.warn(
            f"{label} lies at {grid.level!r}, but {owner} at {wanted.level!r}. If you mean to mix levels, drop that "
            "coordinate to silence this.",
            stacklevel=2,
        )

    for key in "units", PIXELS, COLOURS:
        given, expected = grid.attrs.get(key), wanted.attrs.get(key)
        if not (given and expected and given != expected):
            continue
        if key == "units":
            _check_units(f"{label} has the units {given!r}, but {owner} has {expected!r}.", given, expected)
        elif key == COLOURS:
            raise ValueError(f"{label} has {given} colours, but {owner} has {expected}. Convert the images to RGB.")
        elif {given, expected} != {"uint16", "int32"}:  # Pillow's mode I holds those of 16 bits too
            raise ValueError(
                f"{label} has {given} pixels, but {owner} has {expected}, so their values are on different scales. "
                "Convert the images to one depth."
            )


def _check_units(finding: str, given: str, expected: str) -> None:
    are_same = are_same_units(given, expected)
    if are_same is None:
        warnings.warn(f"{finding} If these differ, convert the values. If not, spell them alike.", stacklevel=3)
    elif not are_same:
        raise ValueError(f"{finding} Convert the values if you have not, and set their attribute `units` to match.")


def mismatch(fitted: tuple[str, ...], given: tuple[str, ...]) -> str:
    """scikit-learn's message for names that differ."""
    message = ""
    for heading, names in (
        ("Feature names unseen at fit time", sorted(set(given) - set(fitted))),
        ("Feature names seen at fit time, yet now missing", sorted(set(fitted) - set(given))),
    ):
        if names:
            shown = names if len(names) <= MOST_NAMES else [*names[:MOST_NAMES], "..."]
            message += f"{heading}:\n" + "".join(f"- {name}\n" for name in shown)
    message = message or "Feature names must be in the same order as they were in fit.\n"
    return "The feature names should match those that were passed during fit.\n" + message


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3]))


def _spelled(coord: Coordinate, names: tuple[str, ...]) -> tuple[str, ...] | None:
    """A coordinate's values as text, with 450.0 as "450" if the names have it so. None if they cannot be its values."""
    values = coord.values
    if values.dtype.kind in "OSUT":
        return tuple(map(str, values.astype(str)))
    if values.dtype.kind not in "iuf" or names == tuple(map(str, range(len(names)))):  # pandas only numbered those
        return None
    try:
        numbers = np.array(names, values.dtype if values.dtype.kind == "f" else np.float64)
    except ValueError:
        return None
    spellings = dict(zip(numbers.tolist(), names, strict=True))
    return tuple(spellings.get(value.item(), str(value)) for value in values)


def _cell_order(wanted: Grid, given: Grid) -> Places | None:
    """Where each cell is in the given grid, or None if in the same place."""
    if given.shape != wanted.shape or (wanted.needs_its_names and given.needs_its_names and given.dims != wanted.dims):
        raise ValueError(f"it is {given}, not {wanted}")
    shared = [name for name in wanted.coords if name in given.coords]
    for name in shared:
        units, given_units = (grid.coords[name].attrs.get("units") for grid in (wanted, given))
        if units and given_units and are_same_units(units, given_units) is False:
            raise ValueError(f"its coordinate {name!r} has the units {given_units!r}, not {units!r}")
    if all(wanted.coords[name].is_same(given.coords[name]) for name in shared):
        return None

    orders = [_axis_order(wanted, given, dim, shared) for dim in wanted.dims]
    cells = np.ravel_multi_index(np.ix_(*orders), wanted.shape).ravel()
    for name in shared:
        values, given_values = wanted.values_at(name), given.values_at(name, cells)
        if not wanted.coords[name].agrees(values, given_values):
            raise ValueError(f"its coordinate {name!r} has other values{_ranges(given_values, values)}")
    return None if (np.diff(cells) == 1).all() else cells


def _axis_order(wanted: Grid, given: Grid, dim: str, shared: list[str]) -> Places:
    """Where each place along an axis is in the given grid, going by the coordinates along that axis alone."""
    order = np.arange(wanted.shape[wanted.dims.index(dim)])
    names = [name for name in shared if wanted.coords[name].dims == given.coords[name].dims == (dim,)]
    if all(wanted.coords[name].is_same(given.coords[name]) for name in names):
        return order
    names.sort(key=lambda name: name != dim)  # the axis's own coordinate decides, and the others break ties
    keys, given_keys = (np.rec.fromarrays([grid.coords[name].sortable for name in names]) for grid in (wanted, given))
    if len(np.unique(keys)) < len(keys):
        raise ValueError(f"its coordinate {names[0]!r} differs, and repeats a value, so it cannot be put in order")
    order[np.argsort(keys)] = np.argsort(given_keys)
    return order


def _ranges(given: np.ndarray, wanted: np.ndarray) -> str:
    """The two ranges, which show the usual causes, such as longitudes from -180 against those from 0."""
    if not {given.dtype.kind, wanted.dtype.kind} <= set("iuf"):
        return ""
    return f", from {given.min():g} to {given.max():g} against {wanted.min():g} to {wanted.max():g}"
