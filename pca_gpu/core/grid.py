"""The axes of an N-D input, or some of them. Its cells are numbered in C order, as rows or as features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pca_gpu.core.arrays import Floats

STEP_TOLERANCE = 1e-3  # of the step to a coordinate's next value; values that are closer differ only by rounding
TIME_NAMES = ("time", "valid_time")
LATITUDE_NAMES = ("lat", "latitude")
LATITUDE_UNITS = ("degrees_north", "degree_north", "degrees_N", "degree_N", "degreesN", "degreeN")  # as CF has them


@dataclass(frozen=True, eq=False)
class Coordinate:
    """The labels of the places along one axis or, as for the latitudes of a curved grid, along several."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def is_same(self, other: "Coordinate") -> bool:
        is_alike = self.dims == other.dims and self.values.shape == other.values.shape
        return is_alike and self.agrees(self.values, other.values)

    def agrees(self, own: np.ndarray, others: np.ndarray) -> bool:
        """Whether its `own` values, in any arrangement, equal those but for rounding, as after storage in float32."""
        kinds = {own.dtype.kind, others.dtype.kind}
        if kinds in ({"M"}, {"m"}) or kinds <= set("biu"):
            return np.array_equal(own, others, equal_nan=True)
        if not kinds <= set("iuf"):
            return np.array_equal(own.astype(str), others.astype(str))
        with np.errstate(over="ignore", invalid="ignore"):
            if np.array_equal(own, others, equal_nan=True):
                return True
            is_rounded = (own.astype(np.float32) == others) | (others.astype(np.float32) == own)
            is_near = np.abs(own.astype(np.float64) - others) <= self._tolerance(own.astype(np.float64), others)
        return bool((is_rounded | is_near | (np.isnan(own) & np.isnan(others))).all())

    def _tolerance(self, own: Floats, others: np.ndarray) -> Floats:
        """How far each value may be off. That goes by its own step, as levels or wavelengths may span many decades."""
        distinct = np.unique(own[np.isfinite(own)])
        if len(distinct) < 2:
            return 4 * np.finfo(np.float32).eps * np.abs(own)
        steps = np.diff(distinct, prepend=-np.inf, append=np.inf)
        step = np.minimum(steps[:-1], steps[1:])[np.searchsorted(distinct, own).clip(max=len(distinct) - 1)]
        if len(self.dims) > 1:  # the nearest value may be that of any other cell
            step = np.full(own.shape, np.ptp(distinct) / len(distinct))
        elif distinct[0] > 0 and not (others <= 0).any():  # the scale may be logarithmic
            step = np.minimum(step, own)
        return np.clip(np.finfo(np.float32).eps * np.abs(own), STEP_TOLERANCE * step, step / 4)

    @property
    def sortable(self) -> np.ndarray:
        """The values, with objects such as the dates of other calendars as text."""
        return self.values.astype(str) if self.values.dtype.kind in "OS" else self.values

    @property
    def is_time(self) -> bool:
        is_date = self.values.dtype.kind == "M" or any(hasattr(value, "calendar") for value in self.values.flat[:1])
        return is_date or self.attrs.get("axis") == "T" or " since " in str(self.attrs.get("units"))


@dataclass(frozen=True, eq=False)
class Grid:
    """Some axes with their lengths and coordinates, and the variable that lies along them."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coords: Mapping[str, Coordinate] = field(default_factory=dict)
    is_labelled: bool = False  # whether the input named its axes, so that they are matched by name, and kept by xarray
    name: str | None = None  # of the variable
    attrs: Mapping[str, Any] = field(default_factory=dict)  # of the variable, such as its units
    axes: tuple[int, ...] = ()  # for a `part`, where its axes stand in the whole
    n_whole_axes: int = 0
    level: str | None = None  # the one height, depth or pressure that the variable lies at, such as "plev=50000"
    is_matrix: bool = False  # whether it has two axes and gives plain arrays as results, as in scikit-learn

    @classmethod
    def of_shape(cls, shape: Sequence[int]) -> "Grid":
        return cls(tuple(f"axis_{axis}" for axis in range(len(shape))), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def needs_its_names(self) -> bool:
        """Whether only axes of the same names can match these. A bare matrix with no coordinates is any matrix."""
        return self.is_labelled and bool(self.coords or not self.is_matrix)

    def __str__(self) -> str:
        sizes = " x ".join(f"{size:,}" for size in self.shape)
        return f"{sizes} ({', '.join(map(repr, self.dims))})" if self.is_labelled else sizes

    def part(self, axes: Sequence[int]) -> "Grid":
        """These axes in this order, with the coordinates that lie along them."""
        dims = tuple(self.dims[axis] for axis in axes)
        coords = {name: coord for name, coord in self.coords.items() if set(coord.dims) <= set(dims)}
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, dims=dims, shape=shape, coords=coords, axes=tuple(axes), n_whole_axes=len(self.dims))

    def completed_by(self, other: "Grid") -> "Grid":
        """This grid with what only the other tells: units, a level, or coordinates along an axis that has none."""
        labelled = {dim for coord in self.coords.values() for dim in coord.dims}
        bare = [dim for dim in self.dims if dim not in labelled] if self.dims == other.dims else []
        coords = {dim: other.coords[dim] for dim in bare if dim in other.coords}
        units = {"units": other.attrs["units"]} if "units" in other.attrs else {}
        return replace(
            self, coords={**self.coords, **coords}, attrs={**units, **self.attrs}, level=self.level or other.level
        )

    def axis_order(self, n_others: int) -> tuple[int, ...]:
        """How to transpose an array with that many other axes before these, to put these where they stood."""
        n_axes = n_others + len(self.dims)
        if n_axes != self.n_whole_axes:
            return tuple(range(n_axes))
        others = [axis for axis in range(n_axes) if axis not in self.axes]
        return tuple(np.argsort([*others, *self.axes]).tolist())

    def apart_from(self, other: "Grid") -> "Grid":
        """This grid or, if it shares a name with `other` and so cannot stand beside it, its shape under new names."""
        if {*self.dims, *self.coords}.isdisjoint({*other.dims, *other.coords}):
            return self
        return Grid(tuple(f"{dim}_" for dim in self.dims), self.shape)

    def time_axis(self) -> int | None:
        named = [axis for axis, dim in enumerate(self.dims) if dim.lower() in TIME_NAMES]
        dated = [axis for axis, dim in enumerate(self.dims) if dim in self.coords and self.coords[dim].is_time]
        return next(iter(named + dated), None)

    def values_at(self, name: str, cells: NDArray[np.intp] | None = None) -> np.ndarray:
        """A coordinate's value at each of these cells, or at all."""
        places = np.unravel_index(np.arange(self.size) if cells is None else cells, self.shape)
        coord = self.coords[name]
        return coord.values[tuple(places[self.dims.index(dim)] for dim in coord.dims)]

    def ticks(self, dim: str) -> list[str]:
        """What to call each place along an axis."""
        numbers = np.arange(self.shape[self.dims.index(dim)])
        values: Any = self.coords[dim].values if dim in self.coords else numbers
        if values.dtype.kind == "M":
            values = np.datetime_as_string(values, "auto")
        return [f"{dim}={value}" for value in values.astype(str)]

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """A name for each cell, such as "lat=10.0 lon=2.5"."""
        return tuple(map(" ".join, product(*map(self.ticks, self.dims))))

    def describe(self, cell: int) -> str:
        places = np.unravel_index(cell, self.shape)
        return " ".join(self.ticks(dim)[place] for dim, place in zip(self.dims, places, strict=True))


UNCOUNTED = Grid(("sample",), (0,))  # the rows of an input that has no axes of its own


def component_grid(count: int) -> Grid:
    numbers = Coordinate(("component",), np.arange(1, count + 1))
    return Grid(numbers.dims, (count,), {"component": numbers}, is_labelled=True, name="scores")


def joined(grids: Sequence[Grid]) -> Grid | None:
    """Grids end to end along their first axis, or None if they differ along another."""
    first = grids[0]
    if len(grids) == 1:
        return first
    if not first.dims or any((grid.dims, grid.shape[1:]) != (first.dims, first.shape[1:]) for grid in grids):
        return None
    coords = {}
    for name, coord in first.coords.items():
        if not all(name in grid.coords for grid in grids):
            continue
        each = [grid.coords[name] for grid in grids]
        if first.dims[0] not in coord.dims:
            if not all(coord.is_same(other) for other in each):
                return None
            coords[name] = coord
        elif len({(other.values.dtype.kind in "mM", other.attrs.get("units")) for other in each}) == 1:
            values = np.concatenate([other.values for other in each], coord.dims.index(first.dims[0]))
            coords[name] = replace(coord, values=values)
    return replace(first, shape=(sum(grid.shape[0] for grid in grids), *first.shape[1:]), coords=coords)


def latitude_name(grid: Grid) -> str | None:
    """The coordinate that is marked as latitude or else is named so. One that only numbers the rows comes last."""

    def is_marked(name: str) -> bool:
        attrs = grid.coords[name].attrs
        return attrs.get("standard_name") == "latitude" or attrs.get("units") in LATITUDE_UNITS

    def is_index(name: str) -> bool:
        values = grid.coords[name].values
        return any(np.array_equal(values, first + np.arange(len(values))) for first in (0, 1))

    names = [name for name in grid.coords if is_marked(name) or name.lower() in LATITUDE_NAMES]
    return min(names, key=lambda name: (not is_marked(name), is_index(name)), default=None)


def coslat(grid: Grid | None) -> Floats:
    """The cosine of each cell's latitude, to which its area on a regular grid is proportional."""
    if grid is None or (name := latitude_name(grid)) is None:
        raise ValueError(
            "feature_weight='coslat' needs a coordinate 'lat' or 'latitude' along the features. In an xarray object "
            "or a NetCDF file, rename yours or give it the units 'degrees_north'. Otherwise pass an array of weights."
        )
    degrees = grid.values_at(name).astype(np.float64)
    if grid.coords[name].attrs.get("units", "").startswith("rad"):
        degrees = np.rad2deg(degrees)
    if not (np.abs(degrees).round(4) <= 90).all():
        raise ValueError(f"feature_weight='coslat' needs latitudes from -90 to 90, but {name!r} has other values.")
    return np.sin(np.deg2rad(90 - np.abs(degrees))).clip(0)  # unlike the cosine, exactly 0 at a pole
