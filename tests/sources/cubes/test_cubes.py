"""N-D arrays and files as matrices, against NumPy's own transposing and reshaping."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pca_gpu import PCA, load, read
from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import on_device, to_dense, to_host
from pca_gpu.sources import as_source
from pca_gpu.sources.base import ColumnReadable
from tests.reference import assert_exact, planted

CUBE = planted(30, 4 * 5 * 6, decay=0.7).reshape(30, 4, 5, 6)
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)


def rows_of(data, step=7):
    return np.concatenate([to_dense(to_host(block.values)).copy() for block in as_source(data).blocks(step)])


def flat(array, axes):
    n_rows = np.prod([array.shape[axis] for axis in axes])
    return np.moveaxis(array, axes, range(len(axes))).reshape(n_rows, -1)


def saved_npy(array, folder):
    np.save(folder / "x.npy", array)
    return folder / "x.npy"


def saved_hdf5(array, folder):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=array, chunks=(7, 3, 2, 6))
    return folder / "x.h5"


def saved_zarr(array, folder):
    zarr.create_array(folder / "x.zarr", data=array, chunks=(30, 3, 5, 6))
    return folder / "x.zarr"


KINDS = {
    "numpy": lambda array, _: array,
    "memmap": lambda array, folder: np.load(saved_npy(array, folder), "r"),
    "torch": lambda array, _: pytest.importorskip("torch").from_numpy(array).requires_grad_(),
    "dask": lambda array, _: pytest.importorskip("dask.array").from_array(array, chunks=(16, 4, 3, 6)),
    "npy": saved_npy,
    "fortran npy": lambda array, folder: saved_npy(np.asfortranarray(array), folder),
    "hdf5": saved_hdf5,
    "open hdf5": lambda array, folder: h5py.File(saved_hdf5(array, folder))["x"],
    "zarr": saved_zarr,
}


@pytest.mark.parametrize("axes", [(0,), (2, 1), (0, 1, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_columns_and_samples(tmp_path, kind, axes):
    source = read(KINDS[kind](CUBE, tmp_path), sample_dims=axes)
    expected = flat(CUBE, axes)
    assert_array_equal(rows_of(source, 13 * len(axes) ** 2), expected)
    assert_array_equal(np.vstack([block.values for block in source.column_blocks(47)]), expected.T)
    assert_array_equal(source.sample(4)[0], expected[0])


@settings(max_examples=60)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(1, 20), st.data())
def test_any_split_of_any_shape_through_files(tmp_path_factory, shape, step, data):
    array = np.random.default_rng(0).random(shape)
    order = data.draw(st.permutations(range(len(shape))))
    axes = order[: data.draw(st.integers(1, len(shape) - 1))]
    folder = tmp_path_factory.mktemp("cube")
    stored = np.asfortranarray(array) if data.draw(st.booleans()) else array
    source = read(saved_npy(stored, folder), sample_dims=axes)
    assert_array_equal(rows_of(source, step), flat(array, axes))
    assert_array_equal(np.vstack([block.values for block in source.column_blocks(step)]), flat(array, axes).T)


@pytest.mark.parametrize("axes", [(0,), (3,), (0, 1, 2), (1, 2, 3), (3, 0)])
def test_results_come_back_in_shape(device, tmp_path, axes):
    matrix = flat(CUBE, axes)
    pca = PCA(device=device)
    scores = pca.fit_transform(read(CUBE, sample_dims=axes))
    count = pca.n_components_
    assert scores.shape == (*(CUBE.shape[axis] for axis in axes), count)
    assert_allclose(scores.reshape(-1, count), (matrix - matrix.mean(axis=0)) @ pca.components_.T, atol=1e-9)
    assert pca.maps().shape == (count, *np.delete(CUBE.shape, axes))
    assert_array_equal(pca.maps().reshape(count, -1), pca.components_)
    assert_allclose(pca.inverse_transform(scores), CUBE if list(axes) == sorted(axes) else CUBE.T.transpose(0, 2, 1, 3))

    # A saved model knows which axes hold the features, in an array and in a file.
    pca.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    in_order = np.moveaxis(scores, range(len(axes)), np.argsort(np.argsort(axes)))
    assert_allclose(loaded.transform(CUBE), in_order, atol=1e-9)
    loaded.transform_to(saved_npy(CUBE, tmp_path), tmp_path / "scores.npy")
    assert_allclose(np.load(tmp_path / "scores.npy"), in_order, atol=1e-9)
    loaded.inverse_transform_to(tmp_path / "scores.npy", tmp_path / "back.npy")
    assert_allclose(np.load(tmp_path / "back.npy"), CUBE, atol=1e-9)


@pytest.mark.parametrize("axes", [(0,), (0, 1, 3)])
def test_a_cube_on_the_gpu_stays_there(device, axes):
    backend = open_backend(device)
    with backend.active():
        cube = backend.xp.asarray(CUBE)
    pca = PCA(3, device=device)
    scores = pca.fit_transform(read(cube, sample_dims=axes))
    rebuilt = pca.inverse_transform(scores)
    assert_exact(pca, flat(CUBE, axes))
    assert on_device(scores) == on_device(rebuilt) == (device != "cpu")
    assert_allclose(to_host(rebuilt.copy()), pca.inverse_transform(pca.transform(CUBE)), atol=1e-9)


def test_a_tensor_gives_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(CUBE).to(torch.bfloat16)
    pca = PCA()
    scores = pca.fit_transform(read(tensor, sample_dims=(0, 2, 3)))
    torch.testing.assert_close(pca.inverse_transform(scores), tensor.float())


def test_masks_and_marks_are_gaps():
    is_gap = np.random.default_rng(0).random(IMAGES.shape) < 0.1
    expected = np.where(is_gap, np.nan, IMAGES).reshape(12, -1)
    assert_array_equal(rows_of(read(np.ma.array(IMAGES, mask=is_gap))), expected)
    assert_array_equal(rows_of(read(np.where(is_gap, -999, IMAGES.astype("i2")), na_values=-999)), expected)
    with pytest.raises(ValueError, match=r"NaN.* at 'axis_0=0 axis_1=0 axis_2=0 axis_3=2'"):
        PCA(2).fit(read(np.ma.array(IMAGES, mask=is_gap)))


@pytest.mark.parametrize("axes", [0, (0, 1)])
def test_a_cube_larger_than_the_memory_limit(tmp_path, axes):
    cube = planted(200, 100 * 400, decay=0.5, dtype="f4").reshape(200, 100, 400)  # 32 MB
    path = saved_npy(cube, tmp_path)
    expected = PCA(2, device="cpu").fit(read(cube, sample_dims=axes))
    tracemalloc.start()
    pca = PCA(2, device="cpu", memory_limit="20MB").fit(read(path, sample_dims=axes))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-5)


def test_chunks_of_whole_samples_are_not_unpacked_for_each_block_of_columns(tmp_path):
    shape = 4000, 180, 360
    for name, chunks in {"maps": (1, 180, 360), "series": (4000, 1, 360)}.items():
        zarr.create_array(tmp_path / name, shape=shape, chunks=chunks, dtype="f4")
        assert isinstance(read(tmp_path / name), ColumnReadable) == (name == "series")


def test_several_files_and_one_output_for_each(tmp_path):
    (tmp_path / "in").mkdir()
    scenes = [CUBE[:9, :, 0], CUBE[9:9, :, 0], CUBE[9:, :3, 0]]
    for number, scene in enumerate(scenes):
        np.save(tmp_path / "in" / f"{number}.npy", scene)
    source = pickle.loads(pickle.dumps(read(tmp_path / "in", sample_dims=(0, 1))))
    pca = PCA(2).fit(source)
    assert_exact(pca, np.vstack([scene.reshape(-1, 6) for scene in scenes]))
    assert pca.transform(source).shape == (9 * 4 + 21 * 3, 2)  # scenes of two widths make no one image
    for path, scene in zip(pca.transform_to(source, f"{tmp_path}/out/"), scenes, strict=True):
        assert_allclose(np.load(path), (scene - pca.mean_) @ pca.components_.T, atol=1e-9)
    np.save(tmp_path / "in" / "0.npy", scenes[0][:5])
    with pytest.raises(ValueError, match=r"0\.npy has changed"):
        pca.fit(source)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PCA().fit(CUBE), r"read\(X, sample_dims=0\).*sample_dims=\(0, 1, 2\)"),
        (lambda: read(CUBE, sample_dims=4), "no axis '4'"),
        (lambda: read(CUBE, sample_dims=(0, -4)), "each axis once"),
        (lambda: read(CUBE, sample_dims=range(4)), "leave one for the features"),
        (lambda: read(CUBE * 1j), "Complex"),
        (lambda: read(CUBE, columns="a"), "does not apply to an array"),
        (lambda: read(CUBE, transpose=True), "is for a matrix"),
        (lambda: read([CUBE[0], CUBE[1].T]), "not on the grid of the first array: it is 6 x 5 x 4, not 4 x 5 x 6"),
        (lambda: PCA(2).fit(read(CUBE)).transform(CUBE.swapaxes(1, 2)), "not on the grid of the model"),
        (lambda: PCA(feature_weight="coslat").fit(read(CUBE)), "needs a coordinate 'lat'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_list_of_images():
    for images in list(IMAGES), [Image.fromarray(image) for image in IMAGES]:
        assert_array_equal(rows_of(read(images), 5), IMAGES.reshape(12, -1))
    assert PCA(2).fit(read(list(IMAGES[..., 0]))).maps().shape == (2, 6, 8)
    assert PCA(2).fit(list(IMAGES[..., 0])).n_features_in_ == 8  # without `read`, they are blocks of rows


def test_a_folder_of_images(tmp_path):
    pl = pytest.importorskip("polars")
    (folder := tmp_path / "faces").mkdir()
    (folder / "README.txt").write_text("Twelve pictures.")
    for number, pixels in enumerate(IMAGES):
        image = Image.fromarray(pixels)
        exif = Image.Exif()
        if number == 3:  # as a camera that was held sideways saves it
            image = image.transpose(Image.Transpose.ROTATE_90)
            exif[0x0112] = 6
        if number == 4:  # with a colour of the palette for each pixel, since `quantize` may merge some
            image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
            image.putpalette(pixels.tobytes())
        image.save(folder / f"{number}.{'tif' if number == 5 else 'png'}", exif=exif)
    assert_array_equal(rows_of(folder), IMAGES.reshape(12, -1))
    assert_array_equal(rows_of(read(folder, sample_dims=["image", "y", "x"])), IMAGES.reshape(-1, 3))
    pca = PCA(2).fit(folder)
    assert_exact(pca, IMAGES.reshape(12, -1))
    assert pca.maps().shape == (2, 6, 8, 3)
    pca.transform_to(folder, tmp_path / "scores.csv")
    assert pl.read_csv(tmp_path / "scores.csv")["file"][9:].to_list() == ["9.png", "10.png", "11.png"]

    Image.fromarray(IMAGES[0, :5]).save(folder / "small.png")
    with pytest.raises(ValueError, match=r"small\.png is not on the grid of .*0\.png: it is 5 x 8 x 3"):
        read(folder)
    (folder / "small.png").write_bytes((folder / "0.png").read_bytes()[:100])
    with pytest.raises(ValueError, match=r"small\.png cannot be read"):
        PCA(2).fit(folder)


def test_pictures_beside_other_data_are_not_read(tmp_path):
    np.savetxt(tmp_path / "data.txt", CUBE[:, 0, 0])
    Image.fromarray(IMAGES[0]).save(tmp_path / "scree.png")
    assert_array_equal(rows_of(tmp_path), CUBE[:, 0, 0])


def test_the_pages_of_a_tiff_file(tmp_path):
    pages = IMAGES[..., 0].astype(np.uint16) * 200
    first, *others = map(Image.fromarray, pages)
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    assert_array_equal(rows_of(tmp_path / "stack.tif"), pages.reshape(12, -1))


def test_a_transposed_matrix(tmp_path):
    matrix = CUBE[:, 0, 0]
    for data in matrix, matrix.tolist(), saved_npy(matrix, tmp_path), scipy.sparse.csr_array(matrix):
        source = read(data, transpose=True)
        assert_array_equal(rows_of(source), matrix.T)
        pca = PCA()
        assert_allclose(pca.inverse_transform(pca.fit_transform(source)), matrix.T, atol=1e-9)


def test_a_table_with_a_gene_a_row(tmp_path):
    pl = pytest.importorskip("polars")
    matrix = CUBE[:, 0, 0]
    genes = [f"g{number}" for number in range(30)]
    table = pl.DataFrame({"gene": genes, "length": np.arange(30) % 7, **dict(zip("abcdef", matrix.T, strict=True))})
    table.write_csv(tmp_path / "genes.csv")
    source = read(tmp_path / "genes.csv", transpose=True, exclude="length")
    pca = PCA(2).fit(source)
    assert_exact(pca, matrix.T)
    assert list(pca.feature_names_in_) == genes
    pca.transform_to(source, tmp_path / "scores.csv")
    scores = pl.read_csv(tmp_path / "scores.csv")
    assert scores["sample"].to_list() == list("abcdef")

    def transformed(rows):
        return pca.transform(read(rows, transpose=True, exclude="length"))

    more = pl.concat([table.reverse(), table.head(1).with_columns(gene=pl.lit("new"))])
    assert_allclose(transformed(more), scores["PC1", "PC2"], atol=1e-9)
    with pytest.raises(ValueError, match="no row for 1 of the model's features: 'g0'"):
        transformed(table[1:])
    with pytest.raises(ValueError, match="Several rows are named 'g0'"):
        transformed(pl.concat([table, table[:1]]))
    with pytest.raises(ValueError, match="takes one file"):
        read([tmp_path / "genes.csv"] * 2, transpose=True)


def test_images_of_different_depths(tmp_path):
    images = [Image.fromarray(pixels) for pixels in (*IMAGES[:3, ..., 0], IMAGES[3, ..., 0] * np.uint16(257))]
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    PCA(2).fit(paths[:3]).save(tmp_path / "model.npz")
    for method, data in (read, paths), (read, images), (load(tmp_path / "model.npz").transform, paths[3]):
        with pytest.raises(ValueError, match=r"has u?int(16|32) pixels, but .* has uint8"):
            method(data)
    images[3].convert("I").save(tmp_path / "3.pgm")
    assert read([paths[3], tmp_path / "3.pgm"]).n_rows == 2


def test_which_columns_of_a_transposed_table_are_samples(tmp_path):
    pl = pytest.importorskip("polars")
    rng = np.random.default_rng(0)
    counts = rng.poisson(20, (30, 4))
    ids = rng.permutation(9000)[:30]
    samples = dict(zip(["target", "ctrl_id", "lipid", "d"], counts.T, strict=True))

    def opened(leading, **options):
        pl.DataFrame(leading | samples).write_csv(tmp_path / "genes.csv")
        return read(tmp_path / "genes.csv", transpose=True, **options)

    for source in opened({"Geneid": ids}), opened({"gene_id": ids}), opened({"entrez": ids}, exclude="entrez"):
        assert source.feature_names == tuple(map(str, ids))
        assert_array_equal(rows_of(source), counts.T)
    assert "not samples: 'entrez'" in source.origin.notes
    assert_array_equal(rows_of(opened({})), counts.T)
    for leading in {"entrez": ids}, {"gene": [f"g{number}" for number in ids], "entrez_id": ids}:
        with pytest.raises(ValueError, match=r"'entrez(_id)?' holds distinct whole numbers"):
            opened(leading)


@pytest.mark.parametrize("name", ["thyroid", "COVID"])
def test_a_sample_whose_name_ends_as_an_id_does(name):
    pl = pytest.importorskip("polars")
    table = pl.DataFrame({"gene": list("abc"), name: [70, 4, 900], "liver": [5, 300, 1]})
    assert read(table, transpose=True).n_rows == 2
