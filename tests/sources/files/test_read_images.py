"""Images as files and as Pillow objects, against the arrays that they were written from."""

import io
import pickle

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from pca_gpu import PCA, load, read
from pca_gpu.sources.files.formats import image as image_format
from tests.reference import assert_exact

NO_DATA_TAG = 42113
ORIENTATION_TAG = 274


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drawn(dtype, *shape):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(max(limits.min, -(2**40)), min(limits.max, 2**40), shape, endpoint=True).astype(dtype)


def rows_of(data, step=3, **options):
    return np.concatenate([np.array(block.values) for block in read(data, **options).blocks(step)])


def assert_frames(path, frames, as_object=True):
    expected = np.reshape(frames, (len(frames), -1))
    assert read(path).grid.shape == np.shape(frames)[1:]
    assert_array_equal(rows_of(path), expected)
    if as_object:
        with Image.open(path) as image:
            assert_array_equal(rows_of([image]), expected)
            image.load()
            assert_array_equal(rows_of([image]), expected)


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"]),
    n_frames=st.integers(1, 3),
    n_bands=st.integers(2, 6),
    by_band=st.booleans(),
    layout=st.sampled_from([{}, {"rowsperstrip": 5}, {"tile": (16, 16)}]),
    compression=st.sampled_from([None, "lzw", "zlib", "packbits", "zstd"]),
    byteorder=st.sampled_from("<>"),
    bigtiff=st.booleans(),
)
def test_a_tiff_file_keeps_every_band_bit_and_sign(dtype, n_frames, n_bands, by_band, layout, **options):
    frames = drawn(dtype, n_frames, 19, 21, n_bands)
    stored = np.moveaxis(frames, -1, 1) if by_band else frames
    planes = "separate" if by_band else "contig"
    tifffile.imwrite("a.tif", stored, photometric="minisblack", planarconfig=planes, **layout, **options)
    assert_frames("a.tif", frames, as_object=False)
    assert_array_equal(rows_of("a.tif", 50, sample_dims=["image", "y", "x"]), frames.reshape(-1, n_bands))


@pytest.mark.parametrize("n_bands", [1, 2, 3, 4])
def test_16_bit_png(n_bands):
    values = drawn("u2", 5, 7, n_bands).squeeze()
    imagecodecs.imwrite("a.png", values)
    assert_frames("a.png", [values])


@pytest.mark.parametrize(("dtype", "shape"), [("u2", (5, 7, 3)), ("i1", (5, 7)), ("u4", (5, 7)), ("i2", (5, 7))])
def test_what_pillow_would_change_in_a_tiff_file(dtype, shape):
    tifffile.imwrite("a.tif", drawn(dtype, *shape))
    assert_frames("a.tif", [drawn(dtype, *shape)])


@pytest.mark.parametrize("largest", [100, 255, 1023, 65535])
@pytest.mark.parametrize("kind", ["P2", "P3", "P5", "P6"])
def test_netpbm_values_are_not_stretched(kind, largest, tmp_path):
    values = (drawn("u4", 5, 7, 3 if kind in ("P3", "P6") else 1) % (largest + 1)).squeeze()
    binary = values.astype(">u2" if largest > 255 else "u1").tobytes()
    text = " ".join(map(str, values.flat)).encode() + b"\n"
    header = f"{kind}\n# 12 by a camera\n7 5\n{largest}\n".encode()
    (tmp_path / "a.pgm").write_bytes(header + (text if kind in ("P2", "P3") else binary))
    assert_frames("a.pgm", [values])


def test_netpbm_ranges_are_not_mixed_and_frames_follow_one_another(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 100\n\x0a\x20" + b"P5 2 1 100\n\x03\x04")
    (tmp_path / "b.pgm").write_bytes(b"P5 2 1 255\n\x01\x02")
    assert_frames("a.pgm", [[[10, 32]], [[3, 4]]])
    with pytest.raises(ValueError, match=r"uint8 pixels, but .* 0 to 100"):
        read(["a.pgm", "b.pgm"])


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_a_palette_gives_its_colours(suffix):
    image = Image.fromarray(drawn("u1", 5, 7, 3)).quantize(9)
    colours = np.asarray(image.convert("RGB"))
    image.save(f"a.{suffix}")
    assert_frames(f"a.{suffix}", [colours])
    assert_array_equal(rows_of([image, colours]), [colours.ravel()] * 2)
    assert_array_equal(rows_of(image, sample_dims=(0, 1)), colours.reshape(-1, 3))


def test_objects_need_no_read():
    images = [Image.fromarray(pixels).quantize(9) for pixels in drawn("u1", 6, 5, 7, 3)]
    colours = np.array([np.ravel(image.convert("RGB")) for image in images])
    pca = PCA(2).fit(images)
    assert_exact(pca, colours)
    assert_allclose(pca.transform(images[:2]), pca.transform(colours[:2]))
    with pytest.raises(ValueError, match="2D array"):  # and not the palette's numbers as a matrix
        PCA(2).fit(images[0])


def test_palettes_keep_their_transparency_and_their_bits():
    image = Image.fromarray(drawn("u1", 5, 7, 4)).quantize(9)
    image.save("a.png")
    assert_frames("a.png", [np.asarray(image.convert("RGBA"))])
    colormap, numbers = drawn("u2", 3, 256), drawn("u1", 5, 7)
    tifffile.imwrite("a.tif", numbers, colormap=colormap)
    assert_frames("a.tif", [colormap.T[numbers]])


def test_black_is_zero_and_one_bit_gives_255():
    values = drawn("u1", 5, 7)
    tifffile.imwrite("a.tif", values, photometric="miniswhite")
    assert_frames("a.tif", [255 - values])
    for name, options in ("a.png", {}), ("a.tif", {"compression": "group4"}):
        Image.fromarray(values > 127).save(name, **options)
        assert_frames(name, [255 * (values > 127)])


def test_jpeg_inside_tiff_is_rgb():
    values = np.full((32, 32, 3), (200, 40, 90), np.uint8)
    tifffile.imwrite("a.tif", values, compression="jpeg", tile=(16, 16))
    Image.fromarray(values).save("b.png")
    assert np.ptp(rows_of(["a.tif", "b.png"]).astype(int), axis=0).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(orientation):
    image = Image.fromarray(drawn("u1", 5, 7, 3))
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    for name in "a.jpg", "a.png":
        image.save(name, exif=exif)
        with Image.open(name) as saved:
            shown = np.asarray(ImageOps.exif_transpose(saved))
            assert_array_equal(rows_of([saved.copy()]), [shown.ravel()])
        assert_frames(name, [shown])
    tifffile.imwrite("a.tif", np.asarray(image), extratags=[(ORIENTATION_TAG, "H", 1, orientation)])
    assert_frames("a.tif", [shown])
    assert_array_equal(rows_of("a.tif", 4, sample_dims=["image", "y", "x"]), shown.reshape(-1, 3))


@pytest.mark.parametrize(
    "options", [{}, {"truncate": True}, {"imagej": True}, {"imagej": True, "truncate": True}, {"volumetric": True}]
)
def test_a_stack(options, tmp_path):
    frames = drawn("u2", 6, 5, 7)
    tifffile.imwrite("a.tif", frames, **options)
    assert_frames("a.tif", frames, as_object=False)
    content = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match="truncated"):
        read("a.tif")


def test_stacks_that_follow_one_another():
    frames = drawn("u2", 10, 5, 7)
    for half in np.split(frames, 2):
        tifffile.imwrite("a.tif", half, truncate=True, append=True)
    assert_frames("a.tif", frames, as_object=False)


@pytest.mark.parametrize(("axes", "kind"), [("TCYX", "imagej"), ("CTYX", "ome")])
def test_the_channels_of_a_stack_are_bands(axes, kind):
    frames = drawn("u2", 6, 5, 7, 2)
    tifffile.imwrite("a.tif", np.einsum(f"TYXC->{axes}", frames), metadata={"axes": axes}, **{kind: True})
    assert_frames("a.tif", frames, as_object=False)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_every_frame_of_an_animation(name):
    frames = drawn("u1", 4, 5, 7, 3)
    first, *others = map(Image.fromarray, frames)
    first.save(name, save_all=True, append_images=others, lossless=True)
    assert_frames(name, frames)
    with Image.open(name) as start, Image.open(name) as later:
        later.seek(2)
        assert_array_equal(rows_of([start, later]), frames[[0, 2]].reshape(2, -1))


def test_every_frame_of_a_16_bit_animation():
    imagecodecs.imwrite("a.png", drawn("u2", 3, 5, 7, 3), codec="apng")
    assert_frames("a.png", drawn("u2", 3, 5, 7, 3))


def test_an_object_that_was_changed_is_taken_as_it_is_now():
    tifffile.imwrite("a.tif", drawn("u1", 5, 7))
    with Image.open("a.tif") as image:
        image.paste(9, (0, 0, 7, 5))
        assert (rows_of([image]) == 9).all()
    content = imagecodecs.png_encode(drawn("u2", 5, 7, 3))
    assert_array_equal(rows_of([Image.open(io.BytesIO(content))]), [drawn("u2", 5, 7, 3).ravel()])


def test_overviews_are_no_images_and_a_mask_gives_gaps():
    values = drawn("u2", 32, 48)
    has_value = values % 5 > 0
    with tifffile.TiffWriter("a.tif") as file:
        file.write(values, metadata=None)
        file.write(has_value, photometric="mask", subfiletype=4, metadata=None)
        file.write(values[::2, ::2], subfiletype=1, metadata=None)
    assert_frames("a.tif", [np.where(has_value, values, np.nan)], as_object=False)


@pytest.mark.parametrize(("dtype", "mark"), [("i2", "-9999"), ("u4", "4294967295"), ("f4", "-3.40282346639e+38")])
def test_a_declared_no_data_value_is_a_gap(dtype, mark):
    values = drawn(dtype, 5, 7)
    values[1, 2] = float(mark)
    tifffile.imwrite("a.tif", values, extratags=[(NO_DATA_TAG, "s", 0, mark)])
    expected = values.astype(float)
    expected[1, 2] = np.nan
    assert_frames("a.tif", [expected])


def test_cmyk_is_not_mixed_with_rgba():
    images = [Image.fromarray(drawn("u1", 5, 7, 3)).convert(mode) for mode in ("CMYK", "RGBA")]
    images[0].save("k.jpg")
    images[0].save("k.tif")
    images[1].save("r.png")
    PCA(1).fit(["k.tif", "k.jpg"]).save("model.npz")
    for method, data in (read, images), (read, ["k.tif", "r.png"]), (load("model.npz").transform, "r.png"):
        with pytest.raises(ValueError, match=r"RGB .*CMYK"):
            method(data)


def test_a_sound_file_is_not_called_damaged(monkeypatch):
    with tifffile.TiffWriter("sizes.tif") as file:
        file.write(drawn("u1", 5, 7))
        file.write(drawn("u1", 6, 7))
    tifffile.imwrite("rare.tif", drawn("u1", 5, 7))
    with tifffile.TiffFile("rare.tif", mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.THUNDERSCAN)
    Image.fromarray(drawn("u1", 5, 7)).save("large.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    tifffile.imwrite("radar.tif", np.ones((5, 7), "c8"))
    causes = {"sizes.tif": "2 is 6 x 7", "rare.tif": "THUNDERSCAN", "large.png": "more pixels", "radar.tif": "Complex"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause) as caught:
            read(name)
        assert "damaged" not in str(caught.value)


def test_a_large_scene_is_read_in_strips(device, monkeypatch):
    monkeypatch.setattr(image_format, "BLOCK_BYTES", 1000)
    scene = drawn("u2", 40, 35, 5)
    tifffile.imwrite("a.tif", scene, photometric="minisblack", planarconfig="contig", tile=(16, 16))
    source = pickle.loads(pickle.dumps(read("a.tif", sample_dims=["image", "y", "x"])))
    assert_exact(PCA(2, device=device).fit(source), scene.reshape(-1, 5))
