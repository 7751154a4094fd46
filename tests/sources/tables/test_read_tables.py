"""The rules that all tables share, and what is particular to Parquet and Arrow."""

import datetime
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

pl = pytest.importorskip("polars")
pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

import pyarrow.parquet as pq  # noqa: E402

from pca_gpu.sources.reading import read  # noqa: E402
from pca_gpu.sources.tables import typed_table  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")

A, B = [1.5, 0.5, 2.5, -1.0], [4.0, 2.0, 8.5, 3.0]
VECTORS = np.random.default_rng(0).normal(size=(50, 6))
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
    "arrow": pl.DataFrame.write_ipc,
    "arrows": pl.DataFrame.write_ipc_stream,
}
FRAMES = {
    "polars": pl.DataFrame.clone,
    "lazy": pl.DataFrame.lazy,
    "pandas": pl.DataFrame.to_pandas,
    "pyarrow": pl.DataFrame.to_arrow,
}
TYPED = [form for form in WRITERS | FRAMES if form != "csv"]


def values(source):
    return np.concatenate([block.values for block in source.blocks(7)])


def carried(source):
    return pl.concat([block.carried for block in source.carrying().blocks(7)])


@pytest.fixture(params=[*WRITERS, *FRAMES])
def form(request):
    return request.param


@pytest.fixture
def save(form, tmp_path):
    def save(columns, name="table"):
        if form in FRAMES:
            return FRAMES[form](pl.DataFrame(columns))
        WRITERS[form](pl.DataFrame(columns), path := tmp_path / f"{name}.{form}")
        return path

    return save


def test_text_dates_and_identifiers_are_carried_and_not_used(save):
    numbers = {name: [7, 8, 9, 10] for name in ["ID", "index", "label", "target", "class", "timestamp", "user_id"]}
    others = {"code": ["007", "008", "120", "009"], "city": ["Oslo", "NA", "1e3x", "Rome"], **numbers}
    source = read(save({"a": A, **others, "day": [datetime.date(2024, 1, 2)] * 4, "b": B}))
    assert source.columns.names and source.feature_names == ("a", "b")
    assert source.columns.unused == (*others, "day")
    assert_array_equal(values(source), np.transpose([A, B]))
    assert carried(source).drop("day").cast(pl.String).equals(pl.DataFrame(others).cast(pl.String))
    assert all(block.carried is None for block in source.blocks(7))


def test_columns_and_exclude(save):
    table = save({"a": A, "label": [1, 0, 1, 1], "^b.*$": B, "*": B})
    assert_array_equal(values(read(table, columns=["label", "a"])), np.transpose([[1, 0, 1, 1], A]))
    assert_array_equal(values(read(table, exclude="*")), np.transpose([A, B]))
    assert carried(read(table, columns="*")).columns == ["a", "label", "^b.*$"]
    for option in ("columns", "exclude"):
        with pytest.raises(ValueError, match=r"has no column 'typo'.*It has 'a'"):
            read(table, **{option: ["typo"]})


def test_text_named_as_a_feature_is_an_error(save):
    with pytest.raises(ValueError, match=r"column 'city'.*'Oslo' is not a number"):
        values(read(save({"a": A, "city": ["Oslo"] * 4}), columns=["a", "city"]))


def test_an_increasing_integer_column_is_a_feature_with_a_warning(save):
    table = save({"step": [1, 2, 5, 9], "a": A})
    with pytest.warns(UserWarning, match=r"'step'.*`exclude` \(--exclude\)"):
        assert values(read(table)).shape == (4, 2)
    assert values(read(table, columns=["step", "a"])).shape == (4, 2)
    assert values(read(table).select(["a"])).shape == (4, 1)


def test_select_takes_a_models_features_by_name(save):
    table = read(save({"b": B, "extra": ["Offline", "1.5", "2", "3"], "label": [1, 0, 1, 1], "a": A}))
    source = table.select(["a", "label", "b"])
    assert source.feature_names == ("a", "label", "b")
    assert_array_equal(values(source), np.transpose([A, [1, 0, 1, 1], B]))
    assert carried(source).columns == ["extra"]
    with pytest.raises(ValueError, match="has no column 'c'"):
        table.select(["a", "c"])


def test_a_status_word_in_a_column_saved_as_text(save):
    table = save({"a": A, "b": ["Offline", "2", "8", "3"]})
    with pytest.raises(ValueError, match=r"(row 0|line 2), column 'b': 'Offline'.*--na-values"):
        values(read(table))
    assert_array_equal(values(read(table, na_values="Offline"))[:, 1], [np.nan, 2, 8, 3])


def test_nulls_are_nan_and_booleans_are_numbers(save):
    source = read(save({"a": [3, None, 1], "b": [0.5, 1.5, None], "c": [True, None, False]}))
    assert_array_equal(values(source), [[3, 0.5, 1], [np.nan, 1.5, np.nan], [1, np.nan, 0]])


def test_wide_integers_keep_their_digits(save):
    stamps = [2**62 + 3, 2**62 + 1, 2**62 + 2]
    assert values(read(save({"t": stamps, "n": [3, 1, 2]})))[:, 0].tolist() == stamps


@pytest.mark.parametrize("beside", [[0.5, 2.5, 1.5, 1.0], [3, None, 1, 2]], ids=["decimals", "a gap"])
def test_wide_integers_are_refused_where_rounding_would_change_their_variance(save, beside):
    steps = np.array([3, 1, 7, 2])
    source = read(save({"n": beside, "t": 2**62 + 1000 * steps}))
    with pytest.raises(ValueError, match=r"'t' holds integers near 4\.61e\+18.*Subtract"):
        values(source)
    assert values(source.select(["t", "n"])).shape == (4, 2)  # a fitted model knows their spread
    spread_out = values(read(save({"n": beside, "t": 2**62 + 10**12 * steps + steps}, "other")))
    assert spread_out[:, 1].var() == pytest.approx(((10**12 + 1.0) * steps).var(), rel=1e-8)


def test_columns_of_a_round_length_are_laid_apart(save):
    matrix = np.random.default_rng(0).normal(size=(512, 3))
    (block,) = read(save(pl.DataFrame(matrix))).blocks(1000)
    assert_array_equal(block.values, matrix)
    assert block.values.strides[1] % 1024


def test_sources_can_be_pickled(save):
    source = pickle.loads(pickle.dumps(read(save({"a": A, "name": list("wxyz")})).carrying()))
    assert_array_equal(values(source)[:, 0], A)
    assert next(source.blocks(7)).carried["name"].to_list() == list("wxyz")


@pytest.mark.parametrize("form", WRITERS)
class TestShards:
    def test_natural_order_and_matching_by_name(self, save, tmp_path):
        save({"b": B[2:], "note": ["p", "q"], "a": A[2:]}, "10")
        save({"a": A[:2], "id": [1, 2], "b": B[:2]}, "2")
        save(pl.DataFrame({"a": A, "b": B}).clear(), "3")
        source = read(tmp_path)
        assert_array_equal(values(source), np.transpose([A, B]))
        assert [block.start for block in source.blocks(2)] == [0, 2]
        (joined,) = source.carrying().blocks(10**6)
        assert_array_equal(joined.values, values(source))
        assert joined.carried.equals(carried(source))
        assert carried(source).cast(pl.String).rows() == [("1", None), ("2", None), (None, "p"), (None, "q")]
        assert [[block.start for block in shard.blocks(7)] for shard in source.shards()] == [[0], [], [0]]
        assert source.sample(100).shape == (4, 2)

    def test_locate_names_the_shard(self, save, form):
        source = read([save({"a": A, "b": B}, name) for name in "xyz"])
        assert source.locate(5, 1).endswith(f"y.{form}, {'line 3' if form == 'csv' else 'row 1'}, column 'b'")

    @pytest.mark.parametrize("order", [1, -1])
    def test_a_column_that_one_shard_lacks(self, save, order):
        paths = [save({"a": A, "b": B}, "full"), save({"a": A}, "part")][::order]
        with pytest.raises(ValueError, match=r"part\.\w+ lacks column 'b'.*--exclude"):
            read(paths)
        assert values(read(paths, exclude="b")).shape == (8, 1)

    @pytest.mark.parametrize("cell", [None, "Offline"])
    def test_a_column_with_no_number_in_the_first_shard_is_not_dropped(self, save, cell):
        paths = [save({"a": A, "b": [cell] * 4}, "1"), save({"a": A, "b": B}, "2")]
        assert_array_equal(values(read(paths, na_values="Offline"))[:, 1], [np.nan] * 4 + B)
        assert read(paths).feature_names == ("a", "b")


@pytest.mark.parametrize("form", TYPED)
class TestVectors:
    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
    @pytest.mark.parametrize("fixed", [True, False])
    def test_the_vector_is_the_features(self, save, monkeypatch, dtype, fixed):
        monkeypatch.setattr(typed_table, "BLOCK_BYTES", 200)
        matrix = (10 * VECTORS).astype(dtype)
        column = pl.Series(matrix) if fixed else pl.Series(matrix).arr.to_list()
        source = read(save({"rank": range(50), "embedding": column, "score": VECTORS[:, 0]}))
        assert (source.columns.vector, source.feature_names, source.n_features) == ("embedding", None, 6)
        assert source.dtype == (dtype if dtype != "int8" else "float64")
        assert_array_equal(values(source), matrix)
        assert carried(source).rows() == list(enumerate(VECTORS[:, 0]))
        assert {tuple(row) for row in source.sample(8)} <= {tuple(row) for row in matrix}

    @pytest.mark.parametrize("row", [0, 40])
    @pytest.mark.parametrize(("vector", "found"), [(None, "no vector"), ([1.0], "a vector of 1 numbers, not 6")])
    def test_a_null_or_short_vector(self, save, row, vector, found):
        vectors = VECTORS.tolist()
        vectors[row] = vector
        with pytest.raises(ValueError, match=f"row {row}, column 'v' has {found}"):
            values(read(save({"v": vectors})))

    def test_a_null_element_is_missing(self, save):
        source = read(save({"v": [[1.0, 2.0], [3.0, None]]}))
        assert_array_equal(values(source), [[1, 2], [3, np.nan]])
        assert source.locate(1, 1).endswith("row 1, column 'v', element 1")

    def test_two_vector_columns(self, save):
        table = save({"u": VECTORS, "v": -VECTORS, "a": VECTORS[:, 0]})
        with pytest.raises(ValueError, match=r"several vector columns: 'u', 'v'.*--columns"):
            read(table)
        with pytest.raises(ValueError, match="or one column of vectors"):
            read(table, columns=["u", "a"])
        assert_array_equal(values(read(table, columns="v")), -VECTORS)


@pytest.mark.parametrize("form", ["parquet", "arrow", "arrows"])
def test_a_truncated_file(save):
    path = save({"v": VECTORS})
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match=r"table\.\w+.*truncated"):
        values(read(path))


@pytest.mark.parametrize("form", ["parquet"])
def test_vector_shards(save, tmp_path):
    save(pl.DataFrame({"v": VECTORS.tolist()}).clear(), "0")
    save({"v": VECTORS.tolist()}, "1")
    assert_array_equal(values(read(tmp_path)), VECTORS)
    save({"v": VECTORS[:, :5]}, "2")
    with pytest.raises(ValueError, match=r"2\.parquet has 5 features"):
        read(tmp_path)


@pytest.mark.parametrize("index", [pd.Index([9, 4, 7, 5]), pd.Index([9, 4, 7, 5], name="well"), pd.Index(list("wxyz"))])
def test_a_pandas_index_is_carried(tmp_path, index):
    frame = pd.DataFrame({"a": A, "b": B}, index=index)
    frame.to_parquet(tmp_path / "table.parquet")
    if index.name is None:
        frame.to_feather(tmp_path / "table.feather")
    for each in [frame, *tmp_path.iterdir()]:
        assert read(each).feature_names == ("a", "b")
        assert carried(read(each)).to_series().to_list() == index.tolist()


def test_a_pandas_column_of_numbers_and_words():
    frame = pd.DataFrame({"a": A, "b": [4.0, "Offline", None, 3]})
    assert_array_equal(values(read(frame, na_values="Offline"))[:, 1], [4, np.nan, np.nan, 3])


@pytest.mark.parametrize("group_rows", [1, 4, 15, 50])
@pytest.mark.parametrize("max_rows", [3, 20, 100])
def test_row_groups_of_any_size_keep_their_order_and_their_numbers(tmp_path, group_rows, max_rows):
    table = pa.table({"name": list(map(str, range(50))), "v": VECTORS.tolist()})
    pq.write_table(table, tmp_path / "table.parquet", row_group_size=group_rows)
    pq.write_table(
        table.set_column(1, "v", [[*VECTORS.tolist()[:47], None, [1], None]]),
        tmp_path / "bad.parquet",
        row_group_size=group_rows,
    )
    with pytest.raises(ValueError, match="row 47, column 'v' has no vector"):
        list(read(tmp_path / "bad.parquet").blocks(max_rows))
    source = read(tmp_path / "table.parquet")
    blocks = list(source.blocks(max_rows))
    assert max(map(len, blocks)) <= max_rows
    assert_array_equal(np.vstack([block.values for block in blocks]), VECTORS)
    assert_array_equal(source.sample(5), VECTORS[:5])
    assert carried(source)["name"].to_list() == list(map(str, range(50)))


@pytest.mark.parametrize("types", [(pl.Int128, pl.Float64), (pl.UInt128, pl.Int8), (pl.UInt64, pl.Int64)])
def test_integers_that_no_numpy_type_holds(tmp_path, types):
    frame = pl.DataFrame({"a": [5, 1, 7, 2], "b": [1, 2, 0, 4]}).cast(dict(zip("ab", types, strict=True)))
    frame.write_ipc(tmp_path / "table.arrow")
    pl.concat([frame] * 20).write_parquet(tmp_path / "table.parquet")
    for each in frame, tmp_path / "table.arrow":
        assert_array_equal(values(read(each)), frame.rows())
    assert_array_equal(values(read(tmp_path / "table.parquet")), frame.rows() * 20)


@pytest.mark.parametrize("form", TYPED)
def test_no_more_rows_are_decoded_at_once_than_are_wanted(save, monkeypatch):
    counts = np.tile(10 * VECTORS, (10, 1)).astype("int16")
    source, lengths = read(save({"v": counts})), []
    convert = typed_table.to_matrix
    monkeypatch.setattr(
        typed_table, "to_matrix", lambda frame, dtype: lengths.append(len(frame)) or convert(frame, dtype)
    )
    assert_array_equal(values(source), counts)
    assert max(lengths) == 7 * VECTORS.shape[1]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    types=st.lists(
        st.sampled_from(["int8", "uint32", "int64", "float16", "float32", "float64"]), min_size=1, max_size=4
    ),
    lengths=st.lists(st.sampled_from([0, 1, 30, 256]), min_size=1, max_size=4).filter(any),
    group_rows=st.sampled_from([7, 256]),
    max_rows=st.sampled_from([5, 100, 10_000]),
    null_share=st.sampled_from([0, 0.1]),
)
def test_parquet_shards_give_the_numbers_that_were_written(
    tmp_path_factory, types, lengths, group_rows, max_rows, null_share
):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("shards")
    matrix = rng.integers(0, 100, (sum(lengths), len(types)))
    is_null = rng.random(matrix.shape) < null_share
    names = [f"x.{column}" for column in range(len(types))]
    table = pa.table(
        [pa.array(matrix[:, at].astype(kind), mask=is_null[:, at]) for at, kind in enumerate(types)], names
    )
    for number, end in enumerate(np.cumsum(lengths)):
        pq.write_table(table[end - lengths[number] : end], folder / f"{number}.parquet", row_group_size=group_rows)
    blocks = read(folder, columns=names[::-1]).blocks(max_rows)
    assert_array_equal(np.vstack([block.values for block in blocks]), np.where(is_null, np.nan, matrix)[:, ::-1])
