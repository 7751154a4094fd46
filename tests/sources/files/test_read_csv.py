"""Text tables, as people and programs save them."""

import bz2
import csv
import gzip
import io
import lzma
import threading
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

pl = pytest.importorskip("polars")
pd = pytest.importorskip("pandas")

from pca_gpu.sources.files.delimited import layout, parser  # noqa: E402
from pca_gpu.sources.files.formats import csv as csv_format  # noqa: E402
from pca_gpu.sources.reading import read  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = "name,a,b,c\nx,1.5,-2,30.25\ny,0.25,4,1e3\nz,7,-6,0.5\nw,2.5,1,8\n"
VALUES = [[1.5, -2, 30.25], [0.25, 4, 1000], [7, -6, 0.5], [2.5, 1, 8]]
HEADER, BODY = CLEAN.split("\n", 1)


def values(source):
    return np.concatenate([block.values for block in source.blocks(1000)])


def carried(source):
    return pl.concat([block.carried for block in source.carrying().blocks(1000)]).to_dict(as_series=False)


def rows_of(matrix, first=""):
    return "".join(first.format(index) + ",".join(map(str, row)) + "\n" for index, row in enumerate(matrix.tolist()))


@pytest.fixture(params=[2000, 0], ids=["by columns", "by cells"])
def table(request, tmp_path, monkeypatch):
    monkeypatch.setattr(parser, "MOST_TYPED_COLUMNS", request.param)

    def write_and_read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(tmp_path / name, **options)

    return write_and_read


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a few kilobytes as long a file, in heads and chunks, as a gigabyte really is."""
    monkeypatch.setattr(csv_format, "CHUNK_BYTES", 256)
    monkeypatch.setattr(layout, "HEAD_BYTES", 256)
    monkeypatch.setattr(csv_format, "HEAD_BYTES", 256)


SPELLINGS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": 'name,a,b,c\nx,"1,5",-2,"30,25"\ny,"0,25",4,1e3\nz,7,-6,"0,5"\nw,"2,5",1,8\n',
    "typeset minus": CLEAN.replace("-", "\u2212"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "".join("".join(cell.rjust(8) for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "space after commas": CLEAN.replace(",", ", "),
    "space before commas": CLEAN.replace(",", " ,").replace("\n", " \n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "quoted and spaced": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CRCRLF": CLEAN.replace("\n", "\r\r\n"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "title": "Plant 7, March\n\n" + CLEAN,
    "Excel title": "Plant 7,,,\r\n,,,\r\n" + CLEAN,
    "Excel separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "Excel empty rows": CLEAN + ",,,\n,,,\n",
    "comments": "# exported 2024-05-01\n# line: 7\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in header": HEADER + ",\n" + BODY,
    "stray quote": CLEAN.replace("x,", '5" nail,'),
    "carriage return in a cell": CLEAN.replace("x,", '"x \ry",'),
    "line break in a cell": CLEAN.replace("x,", '"x\n1,2,3,4",'),
    "units": HEADER + "\n,m,s,kg\n" + BODY,
    "one unit": HEADER + "\n,mV,mV,mV\n" + BODY,
    "units in brackets": HEADER + "\n[-],[bar],,\n" + BODY,
    "data logger": '"TOA5","Station 7"\n' + HEADER + "\nTS,Deg C,%,Volts\n,Avg,Smp,Avg\n" + BODY,
    "notes": CLEAN + "\nSource: plant records, March\n* provisional\n",
    "Excel notes": CLEAN + ",,,\nNotes:,,,\n1. Site x was closed,,,\n,,,\n",
    "notes with an open quote": CLEAN + '\n"Provisional figures\n',
    "closing comment": CLEAN + "# end of export\n",
    "spaces then a tab": "a b c\tname\n" + "".join(f'{a}   {b} {c}\t"car {a}"\n' for a, b, c in VALUES),
    "a tab among spaces": "a b\tc\n" + "".join(f"{a} {b}\t{c}\n" for a, b, c in VALUES),
    "tabs in some lines": CLEAN.replace(",", "\t", 6).replace(",", " "),
    "tabs and labels with spaces": "site " + CLEAN.replace(",", "\t").replace("\n", "\nsite ", 4),
    "R write.csv": '"","a","b","c"\n"1",1.5,-2,30.25\n"2",0.25,4,1000\n"3",7,-6,0.5\n"4",2.5,1,8\n',
    "R write.csv2": '"";"a";"b";"c"\n"1";1,5;-2;30,25\n"2";0,25;4;1000\n"3";7;-6;0,5\n"4";2,5;1;8\n',
    "R write.table": '"a" "b" "c"\n"1" 1.5 -2 30.25\n"2" 0.25 4 1000\n"3" 7 -6 0.5\n"4" 2.5 1 8\n',
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_as_the_clean_file(table, spelling):
    source = table(SPELLINGS[spelling])
    assert source.feature_names == ("a", "b", "c")
    assert_array_equal(values(source), VALUES)
    assert_array_equal(source.sample(10), VALUES)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(table, suffix, module):
    assert_array_equal(values(table(module.compress(CLEAN.encode()), f"table.csv.{suffix}")), VALUES)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_asked_for_and_then_read(table, encoding):
    content = CLEAN.replace("x", "Zoë").replace(",", "\t").encode(encoding)
    with pytest.raises(ValueError, match=r"table\.csv.*not UTF-8.*--encoding"):
        table(content)
    source = table(content, encoding=encoding)
    assert_array_equal(values(source), VALUES)
    assert carried(source)["name"][0] == "Zoë"


@pytest.mark.parametrize("options", [{}, {"index": False}, {"sep": "\t"}, {"sep": ";", "decimal": ","}])
@pytest.mark.parametrize("names", [None, ["a", "b", "c"]])
def test_as_pandas_saves(table, options, names):
    matrix = np.random.default_rng(0).normal(size=(30, 3))
    matrix[4, 2] = matrix[9] = np.nan
    source = table(pd.DataFrame(matrix, columns=names).to_csv(**options))
    assert source.feature_names == tuple(names or "012")
    assert_array_equal(values(source), matrix)


@pytest.mark.parametrize(("header", "names"), [("", None), ("a b c", ("a", "b", "c"))])
def test_as_numpy_saves(table, header, names):
    matrix, text = np.random.default_rng(0).normal(size=(30, 3)), io.StringIO()
    np.savetxt(text, matrix, header=header)
    source = table(text.getvalue(), "table.txt")
    assert source.feature_names == names
    assert_array_equal(values(source), matrix)


@pytest.mark.parametrize("first", ["", "s{},", "#a{}f,", "target,"])
@pytest.mark.parametrize("width", [1, 2, 3, 12])
def test_no_header(table, first, width):
    for seed in range(10):
        matrix = np.random.default_rng(seed).normal(size=(20, width)).round(3)
        source = table(rows_of(matrix, first))
        assert_array_equal(values(source), matrix)
        assert source.origin.notes == ("no header: the first row is data",)
        assert source.feature_names is None and source.select(["a"]) is None


@pytest.mark.parametrize("text", ["1,2,3\n4,5,6\n9,7,8\n2,2,2\n", "5,10\n3,4\n", "1,2,3\n"])
def test_no_header_over_integers(table, text):
    assert_array_equal(values(table(text)), np.loadtxt(io.StringIO(text), delimiter=",", ndmin=2))


def test_numeric_ids_with_no_header_get_a_warning(table):
    rng = np.random.default_rng(0)
    text = "".join(f"{key},{rng.normal()},{rng.normal()}\n" for key in rng.permutation(10**4)[:30])
    with pytest.warns(UserWarning, match="'column_1'.*exclude"):
        assert values(table(text)).shape == (30, 3)
    assert values(table(text, exclude="column_1")).shape == (30, 2)


@pytest.mark.parametrize(
    ("header", "first", "scale"),
    [
        ("0,1,2", "", 1),
        ("sample,400,402.5,405", "s{},", 1),
        ("sample,400,402,404", "s{},", 1e4),
        ("sample,4000.1,3998.3,3996.2", "s{},", 1),
        ("id,400.1,402.7,403.2", "{},", 1e3),
        ("country,2019,2020,2021", "c{},", 1e4),
        ("x,y,2021", "", 1),
        ("sample,450,550,670", "s{},", 100),
    ],
)
def test_header_of_numbers(table, header, first, scale):
    matrix = np.random.default_rng(0).random((20, 3)) * scale
    source = table(header + "\n" + rows_of(matrix, first))
    assert source.feature_names == tuple(header.split(",")[-3:])
    assert_array_equal(values(source), matrix)


@pytest.mark.parametrize(
    "text", ["7157,672,1956\n0.1,0.3,0.2\n0.5,0.1,0.9\n", "0,1\n1,0\n0,1\n0,0\n", "1,2,3\n0.5,0.1,2.5\n1.5,3.5,0.5\n"]
)
def test_a_first_row_that_could_be_either_is_asked_about(table, text):
    with pytest.raises(ValueError, match=r"line 1 could be column names or data.*--no-header"):
        table(text)
    assert len(values(table(text, header=False))) == len(values(table(text, header=True))) + 1 == text.count("\n")


@pytest.mark.parametrize("offline", [[0], [150], range(100), range(199)], ids=["first", "late", "half", "all but one"])
@pytest.mark.parametrize("header", ["a,b,c\n", ""])
def test_a_status_word_is_an_error_until_it_is_declared(table, small_chunks, offline, header):
    matrix = np.random.default_rng(0).normal(size=(200, 3)).round(2)
    matrix[list(offline), 1] = np.nan
    text = header + rows_of(matrix).replace("nan", "Offline")
    place = f"line {offline[0] + 1 + bool(header)}, column '{'b' if header else 'column_2'}'"
    with pytest.raises(ValueError, match=rf"table\.csv, {place}: 'Offline'.*--na-values"):
        values(table(text))
    assert_array_equal(values(table(text, na_values="Offline")), matrix)


@pytest.mark.parametrize("n_offline", [12, 300])
def test_many_status_words_before_the_first_number(table, small_chunks, n_offline):
    cells = [f"Fault {'ABCDEF'[row % 6]}" for row in range(n_offline)] + [f"{row}.5" for row in range(8)]
    with pytest.raises(ValueError, match="line 2, column 'b': 'Fault A'"):
        values(table("a,b\n" + "".join(f"0.5,{cell}\n" for cell in cells)))


def test_an_unnamed_index_of_two_levels(table):
    assert table(",,a\n1,7,0.5\n1,3,0.25\n2,7,1.5\n").feature_names == ("a",)


@pytest.mark.parametrize("cell", ["$12.50", "12%", "12.5 kg", "(3.5)", '"[0.1, 0.2]"'])
def test_a_column_of_formatted_numbers_is_not_dropped(table, cell):
    remedy = "save the table as Parquet" if "[" in cell else "plain numbers"
    with pytest.raises(ValueError, match=f"line 2, column 'b'.*{remedy}"):
        values(table(f"a,b\n1.5,{cell}\n0.5,{cell}\n"))


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [("a;b\n1.234;5\n2.500;3\n", ".", 1.234), ("a\tb\n1,234\t5\n2,500\t3\n", ",", 1.234)],
)
def test_a_mark_that_may_be_for_thousands_is_not_guessed(table, text, decimal, expected):
    with pytest.raises(ValueError, match=r"line 2, column 'a'.*--decimal"):
        values(table(text))
    assert values(table(text, decimal=decimal))[0, 0] == expected
    assert values(table(text, decimal=".,".replace(decimal, "")))[0, 0] == 1234


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("marks", [",.", ".,", "'.", " ,", "\u202f,"])
@pytest.mark.parametrize("n_plain", [0, 300], ids=["early", "late"])
def test_thousands_marks_that_cannot_be_mistaken(table, small_chunks, separator, marks, n_plain):
    numbers = [0.5] + [7.0] * n_plain + [1234.5, -98765.25, 12.75, 1234567.0]
    cells = [f"{number:,}".removesuffix(".0").translate(str.maketrans(",.", marks)) for number in numbers]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("a", "b"), *((cell, 1) for cell in cells)])
    assert values(table(text.getvalue()))[:, 0].tolist() == numbers


def test_one_sure_thousands_mark_explains_the_others(table):
    assert values(table('a,b\n"1,234",1\n"12,34,567",1\n999,1\n'))[:, 0].tolist() == [1234, 1234567, 999]


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("beside", ["2,5", "2"])
def test_a_late_mark_that_may_be_for_thousands_is_asked_about(table, small_chunks, separator, beside):
    text = ("a;b\n" + "3;1\n" * 300 + f"1.234;{beside}\n").replace(";", separator)
    with pytest.raises(ValueError, match=r"line 302, column 'a': '1\.234'.*--decimal"):
        values(table(text))
    assert values(table(text, decimal=","))[-1, 0] == 1234


def test_points_among_decimal_commas_are_refused(table):
    with pytest.raises(ValueError, match=r"line 3, column 'b': '1\.234'"):
        values(table("a;b\n1,5;7\n2,5;1.234\n"))


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ","), (";", ".")])
def test_integers_or_nothing_at_first_and_decimals_later(table, small_chunks, separator, mark):
    text = "a,b,note,never\n" + "1,,,\n" * 500 + "2.5,0.5,fine,\n"
    source = table(text.replace(",", separator).replace(".", mark))
    assert_array_equal(values(source), [[1, np.nan]] * 500 + [[2.5, 0.5]])
    assert source.columns.unused == ("note", "never")


def test_a_line_of_spaces_in_a_single_column(table):
    assert_array_equal(values(table("a\n1.5\n \n2.5\nNA\n")), [[1.5], [2.5], [np.nan]])


def test_missing_values(table):
    source = table("a,b,land\n,NA,NA\nnan,N/A,DE\n-999.0,-,FR\n1.5,2,-\n", na_values=[-999, "-"])
    assert_array_equal(values(source), [[np.nan, np.nan]] * 3 + [[1.5, 2]])
    assert carried(source) == {"land": ["NA", "DE", "FR", "-"]}


def test_true_and_false_are_numbers_only_in_a_column_of_their_own(table):
    assert_array_equal(values(table("a,b\n1.5,True\n0.5,FALSE\n1,\n")), [[1.5, 1], [0.5, 0], [1, np.nan]])
    assert_array_equal(values(table("a,b\n1.5,True\n\n0.5,FALSE\n")), [[1.5, 1], [0.5, 0]])
    with pytest.raises(ValueError, match="'FALSE' is not a number"):
        values(table("a,b\n1.5,2\n0.5,FALSE\n"))


@pytest.mark.parametrize("gap", ["", "\n"])
def test_wide_integers_keep_their_digits(table, gap):
    stamps = [[1_700_000_000_000_000_003, 5], [1_700_000_000_000_000_001, 4]]
    assert values(table("a,b\n" + rows_of(np.array(stamps)).replace("\n", "\n" + gap))).tolist() == stamps


@pytest.mark.parametrize("at", [0, 1, 120, 199])
@pytest.mark.parametrize("row", ["1.5,2", '"p,q",2', "x,1.5,2,3"])
def test_a_ragged_row(table, small_chunks, at, row):
    rows = ['"x,y",0.5,2'] * 200
    rows[at] = row
    with pytest.raises(ValueError, match=rf"table\.csv, line {at + 2} has [24] fields, but the table has 3"):
        values(table("\n".join(["name,a,b", *rows])))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "has no rows"),
        ("a,b\nx,y\nz,w\n", "no numeric columns"),
        ("a,a\n1,2\n", "more than one column 'a'"),
        ("Report\n1.5,2\n2.5,1\n", "line 1 has 1 fields.*--skip-rows"),
        ("Report,\n,\n1.5,2\n2.5,1\n", "line 1 looks like a title.*--skip-rows"),
        ("1.5\n1.5,2\n2.5,1\n", "line 1 has 1 fields"),
        ("x\n1,5\n2,5\n3,5\n", "line 1 has 1 fields"),
        ("a,b\nmm,1\n1.5,2\n2.5,1\n", "line 2, column 'a': 'mm'.*holds units"),
        ('a,b\n1.5,"x\n2.5,y\n3.5,z\n', "line 2 has a quote"),
        ('a,b\n1.5,"x\n2.5,y\n3.5,"z\n', "line 2 has a quote"),
    ],
)
def test_what_cannot_be_read_says_why(table, text, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        values(table(text))


@pytest.mark.parametrize("place", [0, 12, 20_000, -6])
def test_a_damaged_gzip(table, place):
    packed = bytearray(gzip.compress(rows_of(np.random.default_rng(0).normal(size=(5000, 3))).encode()))
    packed[place] ^= 0xFF
    with pytest.raises(ValueError, match=r"table\.csv\.gz"):
        values(table(bytes(packed), "table.csv.gz"))


def test_a_truncated_gzip(table, small_chunks):
    packed = gzip.compress(rows_of(np.random.default_rng(0).normal(size=(5000, 3))).encode())
    with pytest.raises(ValueError, match=r"table\.csv\.gz is truncated.*line \d{4}"):
        values(table(packed[:-500], "table.csv.gz"))


def test_a_totals_row_is_left_out_but_not_a_row_that_is_only_called_so(table):
    with pytest.warns(UserWarning, match="holds totals"):
        assert_array_equal(values(table(CLEAN + "Total,11.25,-3,1038.75\n")), VALUES)
    assert len(values(table(CLEAN + "total,1,2,3\n"))) == 5


@pytest.mark.parametrize("gap", ["", "\n", ",,,\n"])
@pytest.mark.parametrize("rows", [["mean", "std"], ["median"], ["count", "min", "25%", "max"], ["sem", "mean"]])
def test_rows_of_statistics_are_left_out(table, small_chunks, gap, rows):
    frame = pd.DataFrame(np.random.default_rng(0).gamma(2, 1, (40, 3)), [*range(39), "Max"], list("abc"))
    statistics = pd.concat([frame.describe(), frame.agg(["median", "sem"])]).loc[rows].round(2)
    text = frame.to_csv() + gap + statistics.to_csv(header=False)
    with pytest.warns(UserWarning, match=f"{rows[-1]}'\\), which are left out"):
        assert_array_equal(values(table(text)), frame)


@pytest.mark.parametrize("label", ["average", "SD", "SE", "Max", "n"])
def test_a_sample_with_the_name_of_a_statistic_is_kept(table, label):
    assert len(values(table(CLEAN + f"{label},3,1,20\n"))) == 5


@pytest.mark.parametrize("roles", ["class", "class,,,", ""])
@pytest.mark.parametrize("types", ["d,c,c,c", "discrete,continuous,continuous,continuous"])
def test_the_advice_for_oranges_three_rows_of_header_works(table, types, roles):
    matrix = np.random.default_rng(0).random((20, 3)).round(3)
    text = f"kind,a,b,c\n{types}\n{roles}\n" + rows_of(matrix, "fat,")
    with pytest.raises(ValueError, match="header=False, skip_rows=3"):
        values(table(text))
    assert_array_equal(values(table(text, header=False, skip_rows=3)), matrix)


@pytest.mark.parametrize("axis", [np.linspace(900, 1700, 30), np.arange(4000, 1000, -100)])
def test_wavelengths_beside_transposed_spectra_are_no_sample(table, axis):
    spectra = np.random.default_rng(0).random((3, 30))
    body = ",s1,s2,s3\n" + rows_of(np.column_stack([axis, spectra.T]))
    assert_array_equal(values(table("Wavelength (nm)" + body, transpose=True)), spectra)
    with pytest.raises(ValueError, match=r"column 'x'.*wavelengths.*--exclude"):
        table("x" + body, transpose=True)
    assert_array_equal(values(table("x" + body, transpose=True, exclude="x")), spectra)


def test_plinks_pedigree_and_positions_are_no_genotypes(table):
    raw = "FID IID PAT MAT SEX PHENOTYPE rs1_A rs2_G\nf p1 0 0 1 170.5 0 2\nf p2 0 0 2 162 1 1\n"
    assert table(raw, "t.raw", separator=" ").feature_names == ("rs1_A", "rs2_G")
    traw = "CHR SNP (C)M POS COUNTED ALT p1 p2\n1 rs1 0 50 A G 0 1\n1 rs2 0 90 G T 2 1\n"
    assert_array_equal(values(table(traw, "t.traw", separator=" ", transpose=True)), [[0, 2], [1, 1]])
    assert table("SEX,PHENOTYPE\n1,170.5\n2,162\n").feature_names == ("SEX", "PHENOTYPE")


@pytest.mark.parametrize("word", ["x^y", "x\x01", "BZh9", "plain"])
@pytest.mark.parametrize("last", ["", "3"])
def test_text_that_starts_as_a_compressed_file_does_is_text(table, word, last):
    source = table("name,a,b\n" + f"{word},0.5,{last}\n" * 3 + "z,1.5,2\n")
    assert_array_equal(values(source), [[0.5, float(last or "nan")]] * 3 + [[1.5, 2]])


def test_options_overrule_what_is_worked_out(table):
    source = table("a b\nc d\n1:2,5\n3:4\n", "table.log", separator=":", decimal=",", header=False, skip_rows=2)
    assert_array_equal(values(source), [[1, 2.5], [3, 4]])


def test_locate_counts_the_lines_of_the_file(table, small_chunks):
    source = table("Title\n\nname,a,b\n" + '"two\nlines",1.5,2\n\n' * 100 + "x,1,\n")
    assert source.locate(100, 1).endswith("table.csv, line 304, column 'b'")


def test_what_the_first_lines_of_an_ordinary_shard_leave_open_is_read_in_each(table, tmp_path):
    rows = [f"{row}.5,{900 - row},x\n" for row in range(100)]
    table("a,zip,b\n" + "".join(rows) + "0.5,01234,x\n", "1.csv")
    assert read(tmp_path).columns.unused == ("zip", "b")
    table("a,zip,b\n0.25,00007,1.5\n", "2.csv")
    with pytest.raises(ValueError, match=r"1\.csv, line 2, column 'b': 'x'"):
        values(read(tmp_path))
    table("b;a;zip\nx;0,75;007\n", "3.csv")
    assert_array_equal(values(read(tmp_path, exclude="b"))[-4:, 0], [99.5, 0.5, 0.25, 0.75])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_empty_rows_and_totals_after_many_chunks(table, small_chunks, pack):
    text = "name,a,b\n" + "x,0.5,2\n" * 300 + "Total,150,600\n" + ",,\n" * 300
    with pytest.warns(UserWarning, match="holds totals"):
        assert_array_equal(
            values(table(pack(text.encode()), "t.csv" if pack is bytes else "t.csv.gz")), [[0.5, 2]] * 300
        )


def test_a_limit_on_threads_holds_for_reading(table, small_chunks, monkeypatch):
    threads, parse = set(), parser.Parser.__call__
    monkeypatch.setattr(pl, "read_csv", None)  # which has threads of its own
    monkeypatch.setattr(parser.Parser, "__call__", lambda *given: threads.add(threading.get_ident()) or parse(*given))
    source = table("a,b\n" + "0.5,2\n" * 2000)
    with threadpool_limits(1):
        assert len(values(source)) == 2000
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("change", ["cut", "grown", "reordered"])
def test_a_file_that_changes_while_it_is_read(table, small_chunks, tmp_path, change):
    text = "a,b\n" + "0.5,2\n" * 2000
    blocks = table(text).blocks(100)
    next(blocks)
    later = {"cut": text[:1001], "grown": text + "1.5,3\n", "reordered": "b,a\n" + "2,0.5\n" * 2000}
    (tmp_path / "table.csv").write_text(later[change])
    with pytest.raises(ValueError, match=r"table\.csv.*changed"):
        list(blocks)


def test_a_wide_table(table):
    matrix = np.random.default_rng(0).normal(size=(12, 5000)).round(4)
    source = table("cell," + ",".join(f"g{index}" for index in range(5000)) + "\n" + rows_of(matrix, "00{},"))
    assert_array_equal(values(source), matrix)
    assert carried(source)["cell"][7] == "007"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_expected_rows_is_near(table, pack):
    text = rows_of(np.random.default_rng(0).normal(size=(40_000, 3)))
    source = table(pack(text.encode()), "table.csv" if pack is bytes else "table.csv.gz")
    assert source.n_rows is None
    assert source.expected_rows == pytest.approx(40_000, rel=0.3)


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(
        st.tuples(st.none() | st.floats(), st.text('aNA0 ,;"\n#é', max_size=6), st.none() | st.integers(-99, 99)),
        min_size=1,
        max_size=60,
    ),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    max_rows=st.integers(1, 50),
)
def test_what_the_csv_module_writes_comes_back(table, small_chunks, rows, separator, ending, quoting, max_rows):
    rows, text = [(0.5, "first", 1), *rows, (0.5, "last", 1)], io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows([("a", "t", "b"), *rows])
    blocks = list(table(text.getvalue(), columns=["b", "a"]).carrying().blocks(max_rows))
    assert [block.start for block in blocks] == np.cumsum([0, *map(len, blocks)])[:-1].tolist()
    assert max(map(len, blocks)) <= max_rows
    assert_array_equal(
        np.concatenate([block.values for block in blocks]), np.array([(b, a) for a, _, b in rows], float)
    )
    assert [cell or "" for block in blocks for cell in block.carried["t"]] == [cell for _, cell, _ in rows]


@pytest.mark.parametrize("style", ["{!r}", "{:.6f}", "{:.17g}", "{:+.25E}", "{:.30f}"])
def test_numbers_are_rounded_as_float_rounds_them(table, style):
    rng = np.random.default_rng(0)
    exponents = rng.integers(-9, 9, 2000) if "f" in style else rng.integers(-300, 300, 2000)
    numbers = [0.0, -0.0, *(rng.normal(size=2000) * 10.0**exponents).tolist()]
    ties = [f"{(Decimal(number) + Decimal(np.nextafter(number, np.inf))) / 2:.25e}" for number in numbers]
    cells = [*map(style.format, numbers), *ties]
    assert values(table("\n".join(["a", *cells]))).tobytes() == np.array([float(cell) for cell in cells]).tobytes()


def test_a_long_document_is_read_without_raising_the_csv_modules_limit(table, small_chunks):
    document = 'He said "so, then".\n' * 20_000
    source = table('a,text\n0.5,"' + document.replace('"', '""') + '"\n1.5,short\n')
    assert carried(source) == {"text": [document, "short"]}
    assert csv.field_size_limit() == 131_072


@pytest.mark.parametrize("index_name", [None, "sample"])
def test_several_rows_of_names_as_pandas_saves_them(table, index_name):
    matrix = np.random.default_rng(0).normal(size=(30, 4))
    frame = pd.DataFrame(matrix, columns=pd.MultiIndex.from_product([["in", "out"], ["flow", "heat"]]))
    source = table(frame.rename_axis(index_name).to_csv())
    assert source.feature_names == ("in flow", "in heat", "out flow", "out heat")
    assert_array_equal(values(source), matrix)


def test_merged_cells_over_the_names(table):
    source = table(",in,,out,\nsite,flow,heat,flow,heat\nx,1.5,2,3,4\ny,0.5,1,7,2\n")
    assert source.feature_names == ("in flow", "in heat", "out flow", "out heat")
    assert carried(source) == {"site": ["x", "y"]}


@pytest.mark.parametrize(
    "row", ["Offline,Offline", "Offline,Bad Input", "Warming,Warming", "?,?", "$5,$6", "#REF!,#NUM!"]
)
def test_a_first_row_of_status_words_is_not_taken_for_units(table, row):
    with pytest.raises(ValueError, match=r"line 2, column 'a'.*is not a number"):
        values(table(f"a,b\n{row}\n1.5,2\n2.5,1\n"))


def test_a_row_with_a_date_is_not_taken_for_units(table):
    with pytest.raises(ValueError, match=r"line 2, column 'a': 'Starting'.*'Warming'"):
        values(table("day,a,b\n2024-01-01,Starting,Warming\n2024-01-02,1.5,2\n2024-01-03,2.5,1\n"))


@pytest.mark.parametrize("top", ["channel,1,2,3,4", "name,a,b,c,d"])
def test_a_second_row_of_wavelengths_is_asked_about(table, top):
    matrix = np.random.default_rng(0).random((20, 4))
    text = f"{top}\nnm,400,410,425,430\n" + rows_of(matrix, "s{},")
    with pytest.raises(ValueError, match=r"line 2 could be a second row.*--skip-rows 1"):
        table(text)
    assert_array_equal(values(table(text, skip_rows=1)), matrix)
    assert len(values(table(text, header=True))) == 21


@pytest.mark.parametrize("separator", " \t,")
@pytest.mark.parametrize("counts", [False, True])
def test_word_vectors(table, small_chunks, separator, counts):
    matrix = np.random.default_rng(0).normal(size=(120, 5)).round(4)
    words = [f"w{row}" for row in range(120)]
    words[3:8] = ['"', "'s", '"the', '5"', "#"]
    words[90] = words[119] = '"'
    text = "".join(separator.join([word, *map(str, row)]) + "\n" for word, row in zip(words, matrix, strict=True))
    source = table(f"120{separator}5\n" * counts + text)
    assert_array_equal(values(source), matrix)
    assert carried(source) == {"column_1": words}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("n_lines", [1, 3, 200])
def test_skip_footer(table, small_chunks, pack, n_lines):
    content = pack(("a,b\n" + "0.5,2\n" * 300 + "Count,300,\n" * n_lines).encode())
    name = "t.csv" if pack is bytes else "t.csv.gz"
    with pytest.raises(ValueError, match=r"line 302 has 3 fields.*--skip-footer"):
        values(table(content, name))
    assert_array_equal(values(table(content, name, skip_footer=n_lines)), [[0.5, 2]] * 300)


@pytest.mark.parametrize("last", ["\nsite 9,NA,NA", "\nsite 9,1.5,", "site 9,,", '"site\n\nnote: shut",,'])
def test_a_last_row_is_not_taken_for_a_note(table, last):
    assert len(values(table("name,a,b\nx,1.5,2\ny,0.5,3\n" + last))) == 3


def test_one_error_lists_all_status_words(table, small_chunks):
    rows = ["0.5,2"] * 500
    rows[40], rows[41], rows[300], rows[499] = "0.5,Offline", "Bad,Offline", "I/O Timeout,2", "0.5,Bad"
    text = "\n".join(["a,b", *rows])
    with pytest.raises(ValueError, match=r"line 42, column 'b': 'Offline'.* these: 'Bad', 'I/O Timeout'\. "):
        values(table(text))
    assert np.isnan(values(table(text, na_values=["Offline", "Bad", "I/O Timeout"]))).sum() == 5


@pytest.mark.parametrize("first", ["FID", "#FID"])
def test_plink_identifiers_are_not_features(table, first):
    assert table(f"{first}\tIID\tfid\n7\t301\t0.5\n3\t102\t1.5\n").feature_names == ("fid",)


@pytest.mark.parametrize("separator", ",; ")
@pytest.mark.parametrize("top", ["", "a,b\n" + "0.5,2\n" * 100_000], ids=["first", "late"])
def test_one_enormous_line_is_refused(table, separator, top):
    text = (top + "1," * 1_500_000).replace(",", separator)
    with pytest.raises(ValueError, match=r"has too many columns.*1,000,000"):
        values(table(text))


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("t.xlsx", b"PK\x03\x04", "t.xlsx cannot be read; it may be truncated"),
        ("t.csv", b"PK\x03\x04", "a zip archive or an Excel workbook.*xlsx"),
        ("t.dta", b"r\x02\x01", "a Stata file.*read_stata"),
        ("t.dat", b"<stata_dta>", "a Stata file.*read_stata"),
        ("t.SAV", b"$FL2@(#)", "an SPSS file.*read_spss"),
    ],
)
def test_files_of_other_programs_are_named(table, name, start, message):
    with pytest.raises(ValueError, match=message):
        table(start + bytes(100), name)


def test_text_that_is_only_called_a_workbook(table):
    assert_array_equal(values(table(CLEAN, "t.xls", separator=",")), VALUES)
