"""A model reads a later bare path as it read its own, and still reads a file that was saved in the plain way."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA, load, read
from pca_gpu.cli import main

X = np.random.default_rng(0).standard_normal((30, 3)).round(6) * [1, 2, 4] + [0, 8, 16]
SCORES = PCA(2).fit_transform(X)
WEIGHTS = np.arange(30) % 4


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


TABLE = "a,b,c\n" + lines(X)
BY_FEATURE = lines(
    [["gene", *(f"s{n}" for n in range(30))], *([name, *row] for name, row in zip("abc", X.T, strict=True))]
)
# A file's name, its text, and the options that give X.
FILES = {
    "transposed": ("x.csv", BY_FEATURE, {"transpose": True}),
    "separator": ("x.dat", TABLE.replace(",", "!"), {"separator": "!"}),
    "title": ("x.csv", "run,7,8\nrate,1,2\n" + TABLE, {"skip_rows": 2}),
    "footer": ("x.csv", TABLE + "end,of,file\n", {"skip_footer": 1}),
    "own_names": ("x.csv", "1,2,3\n" + lines(X), {"header": True}),
    "encoding": ("x.csv", TABLE.replace("a", "é"), {"encoding": "cp1252"}),
    "headerless_title": ("x.csv", "made\nby us\n" + lines(X), {"skip_rows": 2}),
    "headerless_order": ("x.csv", lines(X[:, [1, 2, 0]]), {"columns": ["column_3", "column_1", "column_2"]}),
    "headerless_exclude": ("x.csv", lines(np.column_stack([WEIGHTS, X])), {"exclude": "column_1"}),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, text, encoding="utf-8"):
    with open(name, "w", encoding=encoding) as file:
        file.write(text)
    return name


def fitted(case):
    name, text, options = FILES[case]
    return PCA(2).fit(read(written(name, text, options.get("encoding")), **options)), name


def copies(pca):
    pca.save("model.npz")
    return load("model.npz"), pickle.loads(pickle.dumps(pca)), pca.select(), PCA(2).merge(pca), pca


@pytest.mark.parametrize("case", FILES)
def test_its_own_path(case):
    pca, name = fitted(case)
    for each in copies(pca):
        assert_allclose(each.transform(name), SCORES)
        assert each.partial_fit(name).n_samples_ == 60
        assert_allclose(each.mean_, X.mean(axis=0))


@pytest.mark.parametrize("case", ["transposed", "separator", "title", "footer"])
def test_a_plain_table_is_known_by_its_names(case):
    pca, _ = fitted(case)
    pl.from_numpy(X, list("abc")).write_parquet("plain.parquet")
    assert_allclose(pca.transform("plain.parquet"), SCORES)
    if case != "footer":
        assert_allclose(pca.transform(written("plain.csv", TABLE)), SCORES)


@pytest.mark.parametrize(
    ("case", "text", "option"),
    [
        ("footer", TABLE, "skip_footer"),
        ("headerless_title", lines(X), "skip_rows"),
        ("headerless_title", TABLE, "skip_rows"),
        ("title", lines(X), "skip_rows"),
    ],
    ids=["footer", "headerless", "header", "no_names"],
)
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_rows_are_never_skipped_in_silence(case, text, option):
    pca, _ = fitted(case)
    with pytest.raises(ValueError, match=f"{option}=. *, but here"):
        pca.transform(written("plain.csv", text))
    assert_allclose(pca.transform(read("plain.csv")), SCORES)


@pytest.mark.parametrize("options", [{"transpose": True}, {"sample_dims": 1}])
def test_a_transposed_matrix(options):
    for name, rows in {"x.npy": X.T, "square.npy": X[:3].T, "plain.npy": X}.items():
        np.save(name, rows)
    for pca in copies(PCA(2).fit(read("x.npy", **options))):
        for rows, scores in ("x.npy", SCORES), ("square.npy", SCORES[:3]), ("plain.npy", SCORES), (X[:3], SCORES[:3]):
            assert_allclose(pca.transform(rows), scores)


def test_a_later_file_may_lack_an_excluded_column():
    table = pl.from_numpy(X, list("abc")).with_columns(dose=WEIGHTS)
    pca = PCA(2).fit(read(written("x.csv", "title\n" + table.write_csv()), skip_rows=1, exclude="dose"))
    assert_allclose(pca.transform(written("later.csv", "title\n" + TABLE)), SCORES)


def test_a_headerless_file_keeps_its_order_of_columns_when_it_lacks_an_excluded_one():
    rows = X[:, [1, 2, 0]]
    written("x.csv", lines(np.column_stack([rows, WEIGHTS])))
    pca = PCA(2).fit(read("x.csv", exclude="column_4", **FILES["headerless_order"][2]))
    assert_allclose(pca.transform(written("later.csv", lines(rows))), SCORES)


@pytest.mark.parametrize("has_header", [True, False])
def test_the_weight_column_is_used_wherever_a_batch_has_it(has_header):
    table = pl.from_numpy(X, list("abc")).with_columns(w=WEIGHTS)
    table.write_csv("x.csv", include_header=has_header)
    pca = PCA(2).fit("x.csv", sample_weight="w" if has_header else "column_4")
    total = WEIGHTS.sum()
    for each in copies(pca):
        assert_allclose(each.transform("x.csv"), (X - each.mean_) @ each.components_.T)
        assert each.partial_fit("x.csv").n_samples_ == 2 * total
        assert_allclose(each.mean_, np.average(X, axis=0, weights=WEIGHTS))
        assert each.partial_fit("x.csv", sample_weight=np.ones(30)).n_samples_ == 2 * total + 30
    if has_header:
        assert pca.partial_fit(table).n_samples_ == 3 * total + 30
        assert pca.partial_fit(table.drop("w")).n_samples_ == 3 * total + 60


def status_of(words):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    return stopped.value.code


def scores_by_command(*words):
    status = status_of(["transform", "model.npz", *words, "-o", "scores.npy"])
    return status or np.load("scores.npy")


@pytest.mark.parametrize("case", FILES)
def test_the_command_line_reads_as_the_fit_did(case, capsys):
    pca, name = fitted(case)
    pca.save("model.npz")
    assert_allclose(scores_by_command(name), SCORES)
    assert f"read with --{next(iter(FILES[case][2])).replace('_', '-')}" in capsys.readouterr().out


def test_a_flag_overrides_the_fit(capsys):
    fitted("footer")[0].save("model.npz")
    assert scores_by_command(written("plain.csv", TABLE)) == 1
    assert "--skip-footer set to 0 or to 1" in " ".join(capsys.readouterr().err.split())
    assert_allclose(scores_by_command("plain.csv", "--skip-footer", "0"), SCORES)
    assert_allclose(scores_by_command("plain.csv", "--skip-footer", "1"), SCORES[:-1])


def test_the_command_line_saves_the_weight_column():
    pl.from_numpy(X, list("abc")).with_columns(w=WEIGHTS).write_csv("x.csv")
    assert not status_of(["fit", "x.csv", "-k", "2", "--weight-column", "w", "-o", "model.npz"])
    assert load("model.npz").partial_fit("x.csv").n_samples_ == 2 * WEIGHTS.sum()
