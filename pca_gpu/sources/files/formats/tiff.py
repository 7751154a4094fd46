"""The frames of a TIFF file, which tifffile decodes a strip or a tile at a time. `image.py` makes samples of them."""

import json
import logging
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pca_gpu.core.arrays import Array
from pca_gpu.sources.na_values import is_na_value

ORIENTATION = 274
NO_DATA = 42113  # GDAL's tag, which holds a number as text
WHITE_IS_ZERO, PALETTE, YCBCR = 0, 3, 6  # photometric interpretations
OTHER_COLOURS = {5: "CMYK", 6: "YCbCr", 8: "LAB"}  # by photometric interpretation, as Pillow names them
JPEG = (6, 7, 33007, 34892)  # compressions, whose decoder turns YCbCr into RGB

# tifffile logs what it passes over, such as a no-data value that was printed rounded. What matters is raised here.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class UndecodableError(Exception):
    """A file may be sound, but cannot be taken. The message follows its name."""


@dataclass(frozen=True)
class Frame:
    """One image of a file of any format, as its header describes it."""

    shape: tuple[int, int, int]  # rows, columns and bands, as stored
    dtype: np.dtype  # of its decoded values
    depth: str  # their scale, which images must share
    orientation: int = 1
    colours: str = "RGB"  # which stands for grey and for a sensor's bands too
    strip_height: int | None = None  # if some of its rows can be decoded without the others

    @property
    def shown_shape(self) -> tuple[int, ...]:
        height, width, n_bands = self.shape
        plane = (width, height) if self.orientation in (5, 6, 7, 8) else (height, width)
        return plane if n_bands == 1 else (*plane, n_bands)

    def __str__(self) -> str:
        return f"{' x '.join(map(str, self.shown_shape))}, {self.depth} {self.colours}".removesuffix(" RGB")


class Plane(NamedTuple):
    """Where an image lies. A page may be a volume of several, or stand for many that follow it without headers."""

    page_offset: int
    z: int = 0
    bytes_after: int = 0  # from the page's own values to this plane's
    mask_offset: int | None = None  # of a page that tells which cells have a value


class TiffFrames:
    def __init__(self, file: BinaryIO) -> None:
        with _opened(file) as tiff:
            pages = _full_size_pages(tiff)
            images = [page for page in pages if not page.is_mask]
            masks = {page.offset: after.offset for page, after in pairwise(pages) if after.is_mask}
            frames, planes = [], []
            for page in images:
                n_repeats = _n_repeats(tiff, page)
                _check_page(tiff, page, n_repeats)
                frames += [_frame(page, page.offset in masks)] * n_repeats * page.imagedepth
                planes += [
                    Plane(page.offset, z, repeat * page.nbytes, masks.get(page.offset))
                    for repeat in range(n_repeats)
                    for z in range(page.imagedepth)
                ]
            groups = _channels(tiff, len(planes))
        self._planes = [[planes[number] for number in group] for group in groups]
        height, width, n_bands = frames[0].shape
        if groups.shape[1] > 1:
            frames = [replace(frames[0], shape=(height, width, n_bands * groups.shape[1]))] * len(groups)
        self.frames = frames

    def read(self, file: BinaryIO, numbers: slice, rows: slice) -> Iterator[Array]:
        with _opened(file) as tiff:
            for planes in self._planes[numbers]:
                bands = [_values(tiff, plane, rows) for plane in planes]
                yield bands[0] if len(bands) == 1 else np.concatenate(bands, axis=2)


def _opened(file: BinaryIO) -> Any:
    import tifffile

    try:
        return tifffile.TiffFile(file, name="image.tif", _multifile=False)  # an OME-TIFF's siblings are read by name
    except struct.error as error:
        raise EOFError("it ends inside a header") from error


def _full_size_pages(tiff: Any) -> list[Any]:
    """The pages that are not marked as overviews or thumbnails. tifffile only logs that some have been cut off."""
    pages = [tiff.pages.get(number, aspage=True) for number in range(len(tiff.pages))]
    if pages:
        tiff.filehandle.seek(tiff.pages.next_page_offset)
    if not pages or tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise EOFError(f"its page {len(pages) + 1} is missing")
    return [page for page in pages if not page.is_reduced] or pages[:1]


def _n_repeats(tiff: Any, page: Any) -> int:
    """How many images a page stands for. ImageJ writes a stack of over 4 GB so, MetaMorph any, and tifffile if told."""
    if page.is_imagej and len(tiff.pages) == 1:
        return int(tiff.imagej_metadata.get("images", 1))
    if '"truncated": true' in (page.shaped_description or ""):
        return int(np.prod(json.loads(page.shaped_description)["shape"])) // page.size
    return tiff.series[0].size // page.size if page.is_stk else 1


def _channels(tiff: Any, n_planes: int) -> Array:
    """The planes' numbers, with a row for each frame. A stack that has channels as well keeps a page for each."""
    numbers = np.arange(n_planes)
    if n_planes > 1 and (tiff.is_imagej or tiff.is_ome):
        series = tiff.series[0]
        axes = series.axes.partition("Y")[0]
        shape = series.shape[: len(axes)]
        if "C" in axes and len(axes) > 1 and np.prod(shape) == n_planes:
            return np.moveaxis(numbers.reshape(shape), axes.index("C"), -1).reshape(-1, shape[axes.index("C")])
    return numbers[:, None]


def _check_page(tiff: Any, page: Any, n_repeats: int) -> None:
    ends = np.add(page.dataoffsets, page.databytecounts) + (n_repeats - 1) * page.nbytes
    if len(ends) < np.prod(page.chunked) or ends.max() > tiff.filehandle.size:
        raise EOFError("it ends before its last value")
    try:
        page.decode(None, 0)
    except (ValueError, NotImplementedError) as reason:
        raise UndecodableError(f"is a kind of TIFF that cannot be decoded: {reason}. Save it with Deflate.") from None


def _frame(page: Any, has_mask: bool) -> Frame:
    cell = _as_shown(page, np.zeros((1, 1, page.samplesperpixel), page.dtype))
    has_gaps = has_mask or NO_DATA in page.tags
    is_packed = 8 < page.bitspersample < 8 * cell.itemsize and cell.dtype.kind == "u"
    is_converted = page.photometric == YCBCR and page.compression in JPEG
    return Frame(
        shape=(page.imagelength, page.imagewidth, cell.shape[2]),
        dtype=_with_nan(cell.dtype) if has_gaps else cell.dtype,
        depth=f"0 to {2**page.bitspersample - 1}" if is_packed else cell.dtype.name,
        colours="RGB" if is_converted else OTHER_COLOURS.get(page.photometric, "RGB"),
        orientation=int(page.tags.valueof(ORIENTATION, 1)),
        strip_height=page.tilelength or page.rowsperstrip,
    )


def _with_nan(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float32)


def _values(tiff: Any, plane: Plane, rows: slice) -> Array:
    """Some rows of an image as they are shown, with NaN where it declares that there is no value."""
    page = _page_at(tiff, plane.page_offset)
    stored = _stored(page, plane, rows)
    values = _as_shown(page, stored)
    if (mark := page.tags.valueof(NO_DATA)) is not None:
        is_gap = is_na_value(stored, [float(str(mark).replace(",", ".").strip() or "nan")])
        values = np.where(is_gap, np.nan, values.astype(_with_nan(values.dtype)))
    if plane.mask_offset is not None:
        has_value = _stored(_page_at(tiff, plane.mask_offset), plane, rows)
        values = np.where(has_value, values.astype(_with_nan(values.dtype)), np.nan)
    return values


def _page_at(tiff: Any, offset: int) -> Any:
    """A page by its number would take a walk through all that come before it."""
    import tifffile

    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, index=0)


def _stored(page: Any, plane: Plane, rows: slice) -> Array:
    """Rows, columns and bands, from just the strips or tiles that they lie in. A sparse file leaves some out."""
    top, bottom, _ = rows.indices(page.imagelength)
    absent = np.nan if page.dtype.kind == "f" and NO_DATA in page.tags else page.nodata
    values = np.full((bottom - top, page.imagewidth, page.samplesperpixel), absent, page.dtype)
    file = page.parent.filehandle
    for number in range(np.prod(page.chunked)):
        _, (band, z, y, x, _), (depth, height, _, _) = page.decode(None, number)
        if page.databytecounts[number] and z <= plane.z < z + depth and y < bottom and top < y + height:
            file.seek(page.dataoffsets[number] + plane.bytes_after)
            content = file.read(page.databytecounts[number])
            segment, _, _ = page.decode(content, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
            part = segment[plane.z - z, max(top - y, 0) : bottom - y, : page.imagewidth - x]
            values[max(y - top, 0) :, x:, band:][: part.shape[0], : part.shape[1], : part.shape[2]] = part
    return values


def _as_shown(page: Any, stored: Array) -> Array:
    """Colours in place of a palette's numbers, with 0 as black, and with fewer than 8 bits spread to 255 as in PNG."""
    if page.photometric == PALETTE and page.colormap is not None:
        colours = _palette(page.colormap)[stored[..., 0].astype(np.intp)]
        return np.concatenate([colours, stored[..., 1:]], axis=2)
    if stored.dtype.kind not in "bu":
        return stored
    largest = 2**page.bitspersample - 1
    if page.bitspersample < 8:
        stored = np.round(stored * (255 / largest)).astype(np.uint8)
    return max(largest, 255) - stored if page.photometric == WHITE_IS_ZERO else stored


def _palette(colormap: Array) -> Array:
    """A colour for each number. TIFF stores 16 bits, but most palettes have only 8, and some programs store those."""
    high, low = np.divmod(colormap.T, 256)
    if not high.any():
        return low.astype(np.uint8)
    return high.astype(np.uint8) if ((low == 0) | (low == high)).all() else colormap.T
