"""What the attributes of an HDF5 or Zarr array say about it, under the CF conventions of netCDF and in MATLAB's."""

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array
from pca_gpu.sources.na_values import is_na_value
from pca_gpu.sources.wide_integers import is_wide

MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")  # how the names of its numeric classes start


def decoded(array: Any) -> Any:
    """The array as its attributes say that it is meant, which for most is as it is stored."""
    if np.dtype(array.dtype).kind not in "biuf":
        return array
    if "MATLAB_class" in array.attrs:
        return Transposed(array)
    unpacked = Unpacked(array)
    return array if unpacked.is_plain else unpacked


def integer_columns(array: Any) -> range:
    """Those of a decoded array that hold 64-bit integers, which must become floats to make room for NaN."""
    return range(array.n_columns if isinstance(array, Unpacked) and array.may_round else 0)


def holds_numbers(array: Any) -> bool:
    matlab_class = text_of(array.attrs.get("MATLAB_class", "double"))
    return np.dtype(array.dtype).kind in "biufc" and matlab_class.startswith(MATLAB_NUMBERS)


def auxiliary_names(attributes: Mapping[str, Any]) -> list[str]:
    """The arrays that describe the one with these attributes: its coordinates, cell bounds and quality flags."""
    keys = ("bounds", "climatology", "coordinates", "ancillary_variables", "cell_measures")
    return [name for key in keys for name in text_of(attributes.get(key, "")).split()]


def text_of(attribute: object) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


class Transposed:
    """MATLAB stores an array with its axes in reverse order."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.dtype = array.dtype
        self.chunks = array.chunks and array.chunks[::-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[::-1])

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Array:
        sides = index if isinstance(index, tuple) else (index, slice(None))
        return self.array[sides[::-1]].T


class Filled:
    """A netCDF4 variable unpacks and masks its slices itself, so they are not of the dtype that it states."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable
        dtype = variable[:0].dtype
        self.dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
        chunks = variable.chunking()
        self.chunks = tuple(chunks) if isinstance(chunks, list) else None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Array:
        return np.ma.filled(self.variable[index].astype(self.dtype, copy=False), np.nan)


class Unpacked:
    """Values times `scale_factor` plus `add_offset`, with NaN for those that are fill values or out of range."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.chunks = getattr(array, "chunks", None)
        self.n_columns = array.shape[-1] if array.shape else 0
        attributes = array.attrs
        self._declared = np.dtype(array.dtype)
        self._stored = _meant_integers(self._declared, text_of(attributes.get("_Unsigned", "")))
        self._scale = _numbers(attributes, "scale_factor")
        self._offset = _numbers(attributes, "add_offset")
        self._fills = self._as_stored([*_fill_values(array), *_numbers(attributes, "missing_value")])
        is_packed = bool(self._scale or self._offset)

        valid_range = _numbers(attributes, "valid_range")
        lowest = valid_range[:1] or _numbers(attributes, "valid_min")
        highest = valid_range[1:] or _numbers(attributes, "valid_max")
        # CF gives the range as stored. Some writers give it unpacked, which shows in its being of floats.
        is_float_range = any(isinstance(limit, float) for limit in (*lowest, *highest))
        self._has_unpacked_range = is_packed and is_float_range and self._stored.kind != "f"
        self._lowest = self._as_stored(lowest)
        self._highest = self._as_stored(highest)

        changes_values = is_packed or self._fills or lowest or highest
        self.is_plain = not changes_values and self._stored == self._declared
        self.may_round = is_wide(self._stored) and not is_packed
        needs_float64 = is_packed or (changes_values and self._stored.kind != "f")
        self.dtype = np.dtype(np.float64) if needs_float64 else self._stored
        packing = {
            np.asarray(attributes[key]).dtype.name for key in ("scale_factor", "add_offset") if key in attributes
        }
        if len(array.shape) > 2 and packing == {"float32"} and self._stored.itemsize <= 2:  # as CF and xarray have it
            self.dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Array:
        stored = np.asarray(self.array[index]).view(self._stored)
        values = stored.astype(self.dtype)
        missing = is_na_value(stored, self._fills)
        with np.errstate(over="ignore"):  # as a fill value may
            for scale in self._scale:
                values *= scale
            for offset in self._offset:
                values += offset
        # An unpacked value at the end of its range may have been rounded past it, by up to half a step.
        ranged = values if self._has_unpacked_range else stored
        margin = abs(self._scale[0]) / 2 if self._has_unpacked_range and self._scale else 0
        for lowest in self._lowest:
            missing |= ranged < lowest - margin
        for highest in self._highest:
            missing |= ranged > highest + margin
        if missing.any():
            values[missing] = np.nan
        return values

    def _as_stored(self, numbers: list[float]) -> list[float]:
        """Attributes have the declared sign, which `_Unsigned` may overrule. NaN marks nothing new."""
        numbers = [number for number in numbers if not np.isnan(number)]
        if self._stored == self._declared:
            return numbers
        return [np.array(n).astype(self._stored).item() if isinstance(n, int) else n for n in numbers]


def _meant_integers(dtype: np.dtype, unsigned: str) -> np.dtype:
    kind = {"true": "u", "false": "i"}.get(unsigned.lower())
    return np.dtype(f"{dtype.byteorder}{kind}{dtype.itemsize}") if kind and dtype.kind in "iu" else dtype


def _numbers(attributes: Mapping[str, Any], key: str) -> list[float]:
    """An attribute's one number, as a list that is empty if there is none. Two attributes may have several."""
    value = attributes.get(key)
    if value is None:
        return []
    numbers = np.ravel(value)
    try:
        if numbers.dtype.kind not in "biuf":
            numbers = numbers.astype(np.float64)
        if len(numbers) > 1 and key not in ("missing_value", "valid_range"):
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(f"its attribute {key} is not one number") from None
    return numbers.tolist()


def _fill_values(array: Any) -> list[float]:
    attributes = array.attrs
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and fill.endswith("="):  # how xarray puts a float into the JSON of Zarr 3
        return list(struct.unpack("<d", base64.b64decode(fill)))
    if fill is not None:
        return _numbers(attributes, "_FillValue")
    if "_ARRAY_DIMENSIONS" in attributes:  # in Zarr 2, xarray keeps it as the array's own fill value
        return _numbers({"fill_value": getattr(array, "fill_value", None)}, "fill_value")
    # netCDF leaves its default in the cells that were never written. Any value of a byte may be data.
    is_netcdf = "DIMENSION_LIST" in attributes and array.dtype.itemsize > 1
    return [array.fillvalue.item()] if is_netcdf and array.fillvalue else []
