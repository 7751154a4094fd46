"""Images, as files or as Pillow objects. Each frame is one sample, with every band and bit that is stored.

tifffile decodes TIFF. Pillow decodes the rest, except where it would cut or rescale the values.
"""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from io import SEEK_END, BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageMode, UnidentifiedImageError

from pca_gpu.core.arrays import Array
from pca_gpu.core.features import COLOURS, PIXELS
from pca_gpu.core.grid import Coordinate, Grid
from pca_gpu.sources.files.formats.tiff import Frame, TiffFrames, UndecodableError
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.runs import BLOCK_BYTES

OPTIONS = ("na_values", "sample_dims")
DIMS = ("image", "y", "x", "channel")
TIFF_START = re.compile(rb"II[*+]\0|MM\0[*+]")
PNG_START = re.compile(rb"\x89PNG.{20}\x10", re.DOTALL)  # with 16 bits a value
PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}  # by the colour type, which follows the bits
PNG_TAIL_BYTES = 2**16  # where some programs put the EXIF chunk
NETPBM_HEADER = re.compile(rb"\s*P([2356])" + rb"(?:\s|#[^\r\n]*+)+(\d+)" * 3 + rb"(?:#[^\r\n]*+)?\s")


def open_file(path: Path, options: ReadOptions) -> "ImageFile":
    try:
        with naming(path, *ImageFile.damage):
            pixels = Pixels(path)
    except UndecodableError as reason:
        raise ValueError(f"{path} {reason}") from None
    return ImageFile(pixels)


def decoded(image: Any, all_frames: bool = True) -> tuple[Array, Grid]:
    """A Pillow object's frames and their axes. While it still shows its file, it is read as that file is."""
    if all_frames and not image.tell() and (pixels := _pixels_behind(image)):
        return pixels[(slice(None),) * len(pixels.shape)], pixels.grid()
    image.load()
    frame = _pillow_frame(image, image.getexif())
    values = _upright(_pillow_values(image, _shown_mode(image)), frame.orientation)
    return values.reshape(1, *frame.shown_shape), _grid(frame, 1)


def as_array(image: Any) -> Array:
    """A lone Pillow object's values, with an axis for its frames only if it has several."""
    frames, _ = decoded(image)
    return frames[0] if len(frames) == 1 else frames


def _pixels_behind(image: Any) -> "Pixels | None":
    """The file of a Pillow object, if the object is unchanged and may hold less than that file."""
    if image.format not in ("TIFF", "PNG", "PPM") and not getattr(image, "is_animated", False):
        return None
    with suppress(UndecodableError, *ImageFile.damage):  # the file may be gone, and the object is then all there is
        if image.fp:
            image.fp.seek(0)
        content = image.fp.read() if image.fp else Path(image.filename).read_bytes()
        pixels = Pixels(content)
        if type(pixels.decoder) is PillowFrames and pixels.shape[0] == 1:
            return None
        is_unread = bool(image.tile)
        if is_unread or _are_alike(image, Image.open(BytesIO(content))):
            return pixels
    return None


def _are_alike(first: Any, second: Any) -> bool:
    return first.getpalette() == second.getpalette() and np.array_equal(first, second, equal_nan=True)


class ImageFile(StoredArray):
    damage = (*StoredArray.damage, SyntaxError)

    def __init__(self, pixels: "Pixels") -> None:
        self._pixels = pixels
        super().__init__(pixels.file)

    def opened(self) -> AbstractContextManager[Any]:
        return nullcontext(self._pixels)

    def whole_grid(self) -> Grid:
        return self._pixels.grid(file=Coordinate(DIMS[:1], np.full(self.shape[0], self.path.name)))


class Pixels:
    """The array of a file's frames, of which only the headers are read until it is sliced."""

    def __init__(self, file: Any) -> None:
        self.file = file  # a path, or a file's content
        with self._opened() as opened:
            self.decoder = _decoder_for(opened)
        first, *others = self.decoder.frames
        for number, frame in enumerate(others, start=2):
            if str(frame) != str(first):
                raise UndecodableError(
                    f"has images of different kinds: its first is {first}, but number {number} is {frame}. "
                    "Save those of one kind as a file of their own."
                )
        self.shape = (len(self.decoder.frames), *first.shown_shape)
        self.dtype = np.result_type(*{frame.dtype for frame in self.decoder.frames})
        is_read_in_strips = first.orientation == 1 and math.prod(first.shape) * self.dtype.itemsize > BLOCK_BYTES
        strip_height = first.strip_height if is_read_in_strips else None
        self.chunks = (1, strip_height or self.shape[1], *self.shape[2:])

    def grid(self, **coords: Coordinate) -> Grid:
        return _grid(self.decoder.frames[0], self.shape[0], **coords)

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        frames = self.decoder.frames[index[0]]
        are_upright = all(frame.orientation == 1 for frame in frames)
        stored_rows, shown_rows = (index[1], slice(None)) if are_upright else (slice(None), index[1])
        with self._opened() as file:
            stored = self.decoder.read(file, index[0], stored_rows)
            shown = [_upright(values, frame.orientation) for values, frame in zip(stored, frames, strict=True)]
        stack = shown[0][None] if len(shown) == 1 else np.stack(shown)
        stack = stack if len(self.shape) == len(DIMS) else stack[..., 0]
        return stack[:, shown_rows, *index[2:]].astype(self.dtype, copy=False)

    def _opened(self) -> BinaryIO:
        return BytesIO(self.file) if isinstance(self.file, bytes) else self.file.open("rb")


def _grid(frame: Frame, n_frames: int, **coords: Coordinate) -> Grid:
    shape = (n_frames, *frame.shown_shape)
    return Grid(DIMS[: len(shape)], shape, coords, attrs={PIXELS: frame.depth, COLOURS: frame.colours})


def _upright(values: Array, orientation: int) -> Array:
    """Rows, columns and bands as a viewer shows them, given one of the eight orientations of TIFF and EXIF."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values


def _decoder_for(file: BinaryIO) -> "TiffFrames | NetpbmFrames | PillowFrames":
    """The content decides, since a suffix is often wrong."""
    start = file.read(32)
    file.seek(0)
    if TIFF_START.match(start):
        return TiffFrames(file)
    if re.match(rb"P[2356][\s#]", start):
        return NetpbmFrames(file)
    return DeepPngFrames(file) if PNG_START.match(start) else PillowFrames(file)


class PillowFrames:
    """The frames of a JPEG, BMP, WebP or 8-bit PNG file."""

    def __init__(self, file: BinaryIO) -> None:
        file.seek(max(0, file.seek(0, SEEK_END) - PNG_TAIL_BYTES))
        has_late_exif = b"eXIf" in file.read()
        try:
            image = Image.open(file)
        except Image.DecompressionBombError:
            raise UndecodableError(
                "has more pixels than Pillow allows. Save it as TIFF, or raise PIL.Image.MAX_IMAGE_PIXELS."
            ) from None
        except UnidentifiedImageError:
            raise UndecodableError("cannot be read as an image. If it is one, save it again as PNG or TIFF.") from None
        # A PNG object's own method decodes the whole image to look for a late EXIF chunk.
        exif = image.getexif() if has_late_exif else Image.Image.getexif(image)
        n_frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's further ones are previews
        self.frames = [_pillow_frame(image, exif)] * n_frames
        self._mode = _shown_mode(image)

    def read(self, file: BinaryIO, numbers: slice, rows: slice) -> Iterator[Array]:
        image = Image.open(file)
        for number in range(len(self.frames))[numbers]:
            image.seek(number)
            yield _pillow_values(image, self._mode)[rows]


def _shown_mode(image: Any) -> str:
    if image.mode in ("P", "PA"):  # the numbers of a palette mean nothing by themselves
        return "RGBA" if image.has_transparency_data else "RGB"
    return "L" if image.mode == "1" else image.mode


def _pillow_frame(image: Any, exif: Any) -> Frame:
    mode = ImageMode.getmode(_shown_mode(image))
    dtype = np.dtype(mode.typestr).newbyteorder("=")
    colours = image.mode if image.mode in ("CMYK", "YCbCr", "LAB", "HSV") else "RGB"
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return Frame((image.height, image.width, len(mode.bands)), dtype, dtype.name, orientation, colours)


def _pillow_values(image: Any, mode: str) -> Array:
    values = np.asarray(image if image.mode == mode else image.convert(mode))
    return np.atleast_3d(values.astype(values.dtype.newbyteorder("="), copy=False))


class DeepPngFrames(PillowFrames):
    """The frames of a 16-bit PNG file, whose colours Pillow would cut to 8 bits."""

    def __init__(self, file: BinaryIO) -> None:
        n_bands = PNG_BANDS.get(file.read(26)[-1], 0)
        super().__init__(file)
        first = self.frames[0]
        frame = Frame((*first.shape[:2], n_bands), np.dtype(np.uint16), "uint16", first.orientation)
        self.frames = [frame] * len(self.frames)

    def read(self, file: BinaryIO, numbers: slice, rows: slice) -> Iterator[Array]:
        from imagecodecs import apng_decode, png_decode

        height, width, n_bands = self.frames[0].shape
        values = (png_decode if len(self.frames) == 1 else apng_decode)(file.read())
        # libpng adds an alpha band for a colour that is marked as transparent.
        return iter(values.reshape(len(self.frames), height, width, -1)[numbers, rows, :, :n_bands])


class NetpbmFrames:
    """The frames of a PGM or PPM file, whose values Pillow would stretch to 255 or 65,535, or cut to 8 bits."""

    def __init__(self, file: BinaryIO) -> None:
        content = file.read()
        self.frames: list[Frame] = []
        self._starts = []
        self._is_text = content[1] in b"23"
        end = 0
        while header := NETPBM_HEADER.match(content, end):
            kind, width, height, largest = map(int, header.groups())
            dtype = np.dtype(np.uint8 if largest < 256 else np.uint16)
            depth = dtype.name if largest in (255, 65535) else f"0 to {largest}"
            n_bands = 3 if kind in (3, 6) else 1
            self.frames.append(Frame((height, width, n_bands), dtype, depth))
            self._starts.append(header.end())
            end = len(content) if self._is_text else header.end() + height * width * n_bands * dtype.itemsize
        if not self.frames or end > len(content):
            raise EOFError("it ends too soon")

    def read(self, file: BinaryIO, numbers: slice, rows: slice) -> Iterator[Array]:
        for frame, start in zip(self.frames[numbers], self._starts[numbers], strict=True):
            file.seek(start)
            if self._is_text:
                values = np.array(re.sub(rb"#[^\r\n]*", b"", file.read()).split()).astype(frame.dtype)
            else:
                content = file.read(math.prod(frame.shape) * frame.dtype.itemsize)
                values = np.frombuffer(content, frame.dtype.newbyteorder(">"))
            yield values.reshape(frame.shape)[rows]
