"""The compiled CSV scanner may give up, but must never disagree with `float` or the `csv` module."""

from decimal import Decimal
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

pytest.importorskip("polars")

from pca_gpu.sources.delimited.layout import Layout
from pca_gpu.sources.delimited.parser import Parser
from pca_gpu.sources.delimited.text import Chunk, TextFile
from pca_gpu.sources.numerals import Numerals


def parser(names="a", features="a", texts="", separator=",", decimal=".", padded=False, flags=""):
    layout = Layout(
        separator, padded or separator == " ", Numerals(decimal, ("-", "Off line")), tuple(names), True, 0, ()
    )
    return Parser(TextFile(Path("table.csv")), layout, features, texts, flags)


def chunk(text):
    return Chunk(text.encode(), 2, text.count("\n"), 1)


def scan(reader, text, margin=70):
    """With blank lines around the text, since numbers near either end of a chunk are read in another way."""
    return reader.scan([chunk("\n" * margin + text + "\n" * (1 + margin))])


@pytest.mark.parametrize("style", ["{!r}", "{:.6f}", "{:.17g}", "{:.18e}", "{:+.25E}", "{:.8g}", "{:.30f}"])
def test_numbers_are_rounded_as_float_rounds_them(style):
    rng = np.random.default_rng(0)
    exponents = rng.integers(-9, 9, 20_000) if "f" in style else rng.choice([*range(-240, 12), *range(30, 240)], 20_000)
    cells = [style.format(number) for number in [0.0, -0.0, *(rng.normal(size=20_000) * 10.0**exponents).tolist()]]
    values, _ = scan(parser(), "\n".join(cells), margin=0)
    assert values.tobytes() == np.array([float(cell) for cell in cells]).tobytes()


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.floats(allow_nan=False, min_value=-1e308, max_value=1e308), st.integers(15, 26))
def test_numbers_half_way_between_two_floats(number, digits):
    cell = f"{(Decimal(number) + Decimal(np.nextafter(number, np.inf))) / 2:.{digits}e}"
    scanned = scan(parser(), cell)
    assert scanned is None or scanned[0].item() == float(cell)


@pytest.mark.parametrize("margin", [0, 70])
def test_every_length_before_and_after_the_point(margin):
    rng, reader = np.random.default_rng(0), parser()
    for n_zeros, n_whole, n_fraction in product([0, 1, 14], range(36), range(-1, 36)):
        digits = ("0" * n_zeros + "".join(rng.choice(list("0123456789"), 70)))[: n_whole + max(0, n_fraction)]
        cell = rng.choice(["", "-", "+"]) + digits[:n_whole] + "." * (n_fraction >= 0) + digits[n_whole:]
        scanned = scan(reader, cell, margin)
        if digits and scanned is not None:
            assert scanned[0].tobytes() == np.float64(float(cell)).tobytes(), cell
        elif digits:  # only near a tie, which takes over 15 digits
            assert len(digits.strip("0")) > 15, cell
        else:
            assert scanned is None or not np.isfinite(scanned[0]).any(), cell


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('1.5,"x ""y"",\nz",NA\r\n\r\n" -2e1 ",, Off line \r\n', {}),
        ('1,5;"x ""y"",\nz";\n-20;;-\n', {"separator": ";", "decimal": ","}),
        ('  1.5   "x ""y"",\nz"  nan \n-20 "" NA\n', {"separator": " "}),
        ('"1,5", "x ""y"",\nz", ""\n-20, , NA\n', {"decimal": ",", "padded": True}),
    ],
)
def test_ordinary_spellings_do_not_make_it_give_up(text, options):
    values, texts = parser("atb", "ba", "t", **options).scan([chunk(text), chunk(text * 4)])
    assert_array_equal(values, [[np.nan, 1.5], [np.nan, -20]] * 5)
    assert texts["t"].to_list() == ['x "y",\nz', None] * 5


@pytest.mark.parametrize("separator", ",; \t")
def test_whatever_it_accepts_it_reads_as_the_csv_module_does(separator):
    rng, accepted = np.random.default_rng(0), 0
    cells = ["1", "1e3", '"7"', "NA", "-2.5", "", " 4 ", "-", "True", "3,5", '"a,b"']
    faults = ['"', '""', " ", "\n", "\r", "\r\n", ",", ";", "\t", ".", "e", "+", "é", "0"]
    for _ in range(1500):
        rows = [separator.join(rng.choice(cells[: rng.integers(1, 12)], 3)) for _ in range(2)]
        text = "\n".join(rows)
        for at in rng.integers(len(text) + 1, size=rng.integers(3)):
            text = text[:at] + rng.choice(faults) + text[at:]
        roles = "".join(rng.permutation(list("abc")))
        options = {"decimal": rng.choice([".", ".", ","]), "padded": bool(rng.integers(2)), "flags": roles[0]}
        reader = parser("abc", roles[: rng.integers(1, 3)], roles[2], separator, **options)
        if (scanned := scan(reader, text, rng.choice([0, 70]))) is not None:
            values, texts = reader.parse_records(chunk(text + "\n"))
            assert_array_equal(scanned[0], values, repr(text))
            assert scanned[1].equals(texts), repr(text)
            accepted += 1
    assert accepted > 300
