"""What an array's attributes say about its values, under the CF conventions and under MATLAB's.

NetCDF, HDF5 and Zarr arrays and open xarray objects are all decoded here, so the same data gives the same numbers.
"""

import base64
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pca_gpu._util.extras import require
from pca_gpu.core.arrays import Array
from pca_gpu.sources.na_values import is_na_value
from pca_gpu.sources.recognise import is_from
from pca_gpu.sources.wide_integers import is_wide

ATTRIBUTES = (
    *("scale_factor", "add_offset", "_Unsigned"),
    *("_FillValue", "missing_value"),
    *("valid_range", "valid_min", "valid_max"),
)
# What the netCDF library leaves in a cell that was never written (NC_FILL_* in netcdf.h). Any byte may be data.
UNWRITTEN = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


def decoded(array: Any, values: Any = None) -> Any:
    """An open array whose slices are as its attributes say that they are meant. Most are meant as they are stored.

    `values` may stand in for the array when it is sliced.
    """
    values = array if values is None else values
    if np.dtype(array.dtype).kind not in "biuf":
        return values
    if is_from(array, "netCDF4.Variable"):
        return Decoded(StoredValues(array), Decoder(array.dtype, vars(array), is_netcdf=True))
    if not is_from(array, "h5py", "h5netcdf", "zarr"):
        return values
    if "MATLAB_class" in array.attrs:  # MATLAB stores the axes in reverse order
        return Transposed(values, range(array.ndim)[::-1])
    attributes = {key: array.attrs[key] for key in ATTRIBUTES if key in array.attrs}
    is_netcdf = "DIMENSION_LIST" in array.attrs and bool(getattr(array, "fillvalue", None))
    decoder = Decoder(array.dtype, attributes | _zarr_fill_value(array), is_netcdf)
    return values if decoder.is_plain else Decoded(values, decoder)


def integer_columns(array: Any) -> range:
    """The columns of a decoded array that hold 64-bit integers, which must become floats to make room for NaN."""
    return range(array.shape[-1] if isinstance(array, Decoded) and array.decoder.may_round else 0)


def text_of(attribute: object) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


class Decoder:
    """A function from stored values to meant ones. xarray unpacks them, and turns the fill value into NaN.

    This adds the gaps that xarray leaves in: values outside the valid range, cells of a NetCDF file that were never
    written, and a `missing_value` of another type than the data. For values that xarray has decoded already, give
    their `encoding`, which holds the attributes that it applied.
    """

    def __init__(
        self, dtype: np.dtype, attributes: Mapping[str, Any], is_netcdf: bool, encoding: Mapping[str, Any] | None = None
    ) -> None:
        facts = {**(encoding or {}), **attributes}
        self._stored = np.dtype(encoding["dtype"] if encoding else dtype)
        self._packing = _packing(facts, self._stored)
        fills = self._storable(_numbers(facts, "_FillValue"))
        marks = [mark for mark in self._storable(_numbers(facts, "missing_value")) if mark not in fills]
        if is_netcdf and "_FillValue" not in facts and self._stored.name in UNWRITTEN:
            marks.append(self._stored.type(UNWRITTEN[self._stored.name]))

        applicable = self._packing | ({"_FillValue": fills[0]} if fills else {})
        self._unapplied = {key: value for key, value in applicable.items() if key in attributes}
        self._marks = [float(str(mark)) for mark in _by_xarray(np.array(marks, self._stored), self._packing)]
        self.limits = self._valid_range(facts)
        self.is_plain = not (self._unapplied or self._marks or self.limits)
        self.dtype = _by_xarray(np.empty(0, dtype), self._unapplied).dtype
        if (self._marks or self.limits) and self.dtype.kind != "f":  # the type that xarray gives it with a fill value
            self.dtype = np.promote_types(self.dtype, np.float32)
        self.may_round = is_wide(self._stored) and self.dtype.kind == "f" and not self._packing

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        values = _by_xarray(stored, self._unapplied)
        if self._marks or self.limits:
            is_gap = is_na_value(values, self._marks) | self.is_invalid(values)
            if is_gap.any():
                return np.where(is_gap, self.dtype.type(np.nan), values)
        return values.astype(self.dtype, copy=False)

    def is_invalid(self, values: np.ndarray) -> Any:
        """Which of these unpacked values lie outside the valid range."""
        return (values < self.limits[0]) | (values > self.limits[1]) if self.limits else np.False_

    def _storable(self, numbers: Sequence[Any]) -> list[Any]:
        """The numbers in the stored type, without those that no stored value can equal."""
        with np.errstate(invalid="ignore", over="ignore"):
            pairs = [(number, number.astype(self._stored)) for number in numbers if not np.isnan(number)]
        is_lenient = self._stored.kind == "f" or "_Unsigned" in self._packing
        return [stored for number, stored in pairs if is_lenient or stored == number]

    def _valid_range(self, facts: Mapping[str, Any]) -> tuple[float, ...]:
        """The lowest and the highest valid value as they are once unpacked, or nothing if any value is valid."""
        both = _numbers(facts, "valid_range")
        lowest = both[:1] or _numbers(facts, "valid_min")
        highest = both[1:] or _numbers(facts, "valid_max")
        if not (lowest or highest):
            return ()
        limits = np.array([lowest[0] if lowest else -np.inf, highest[0] if highest else np.inf], np.float64)
        are_floats = any(limit.dtype.kind == "f" for limit in (*lowest, *highest))
        holds_integers = self._stored.kind != "f"
        if self._packing.get("_Unsigned") == "true" and not are_floats:
            limits[np.isfinite(limits)] %= 2.0 ** (8 * self._stored.itemsize)
        scale = float(self._packing.get("scale_factor", 1))
        # CF gives the range as stored. Some writers give it unpacked, which shows in its being of floats.
        if not (holds_integers and are_floats):
            limits = np.sort(limits * scale + float(self._packing.get("add_offset", 0)))
        # Unpacking may round a value at the end of the range past it.
        is_scaled = not self._packing.keys() <= {"_Unsigned"}
        rounding = abs(scale) / 2 if holds_integers else np.abs(limits) * np.finfo(np.float32).eps
        return tuple((limits + np.array([-1, 1]) * rounding if is_scaled else limits).tolist())


def _by_xarray(values: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    if not attributes:
        return values
    xarray = require("xarray", "xarray", "An array with packed values or a fill value")
    stored = xarray.Dataset({"values": ([f"axis_{axis}" for axis in range(values.ndim)], values, attributes)})
    with np.errstate(over="ignore"):  # as a mark may, when it is scaled
        return xarray.decode_cf(stored, decode_times=False)["values"].to_numpy()


def _packing(facts: Mapping[str, Any], stored: np.dtype) -> dict[str, Any]:
    """The attributes that turn stored numbers into meant ones, in the types that xarray expects."""
    packing: dict[str, Any] = {
        key: number if number.dtype.kind == "f" else np.float64(number)
        for key in ("scale_factor", "add_offset")
        for number in _numbers(facts, key)
    }
    if "_Unsigned" in facts and stored.kind in "iu":
        packing["_Unsigned"] = text_of(facts["_Unsigned"]).lower()
    return packing


def _numbers(attributes: Mapping[str, Any], key: str) -> list[Any]:
    """An attribute's one number, as a list that is empty if there is none. Two attributes may have several."""
    value = attributes.get(key)
    if value is None:
        return []
    numbers = np.ravel(text_of(value).replace(",", " ").split() if isinstance(value, str | bytes) else value)
    try:
        if numbers.dtype.kind not in "biuf":
            numbers = numbers.astype(np.float64)
        if len(numbers) > 1 and key not in ("missing_value", "valid_range"):
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(f"The array's attribute {key} is not one number. Mend or delete it.") from None
    return list(numbers)


def _zarr_fill_value(array: Any) -> dict[str, Any]:
    """xarray writes it to Zarr 3 as base64, and to Zarr 2 as the array's own fill value."""
    fill = array.attrs.get("_FillValue")
    if isinstance(fill, str) and fill.endswith("="):
        return {"_FillValue": struct.unpack("<d", base64.b64decode(fill))}
    if fill is None and "_ARRAY_DIMENSIONS" in array.attrs:
        return {"_FillValue": getattr(array, "fill_value", None)}
    return {}


class Decoded:
    """An array whose slices go through a `Decoder`."""

    def __init__(self, array: Any, decoder: Decoder) -> None:
        self.array = array
        self.decoder = decoder
        self.dtype = decoder.dtype
        self.chunks = getattr(array, "chunks", None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Array:
        return self.decoder(np.asarray(self.array[index]))


class StoredValues:
    """A netCDF4 variable without that library's own decoding, which differs from xarray's."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable
        chunks = variable.chunking()
        self.chunks = tuple(chunks) if isinstance(chunks, list) else None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Array:
        variable = self.variable
        masks, scales = variable.mask, variable.scale
        variable.set_auto_maskandscale(False)
        try:
            return variable[index]
        finally:  # it may be the caller's
            variable.set_auto_mask(masks)
            variable.set_auto_scale(scales)


class Transposed:
    """An array in a file, with its axes in another order. A slice is read in the stored order, and then turned."""

    def __init__(self, array: Any, axes: Sequence[int]) -> None:
        self.array = array
        self.axes = list(axes)
        self.dtype = array.dtype
        self.chunks = array.chunks and tuple(array.chunks[axis] for axis in axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self.axes)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Array:
        sides = index if isinstance(index, tuple) else (index, slice(None))
        return np.asarray(self.array[tuple(sides[place] for place in np.argsort(self.axes))]).transpose(self.axes)
