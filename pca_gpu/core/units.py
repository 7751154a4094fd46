"""Telling two units from two spellings of one, such as "m/s" and "m s**-1"."""

import math
import re
import unicodedata
from collections import defaultdict

# Each unit's spellings, and its definition. A unit that is defined as "" is a base.
_DEFINITIONS = {
    "m meter metre": "",
    "s sec second": "",
    "g gram": "",
    "mol mole": "",
    "K kelvin degK degKelvin": "",
    "degC C celsius degCelsius centigrade degCentigrade": "",
    "degF F fahrenheit degFahrenheit": "",
    "deg degN degNorth degE degEast": "",
    "rad radian": "",
    "month mon": "",
    "year yr": "",
    "min minute": "60 s",
    "h hr hour": "60 min",
    "d day": "24 h",
    "in inch inches": "0.0254 m",
    "ft foot feet": "12 in",
    "kt knot": "1852 m/h",
    "L liter litre": "dm3",
    "N newton": "kg m s-2",
    "Pa pascal": "N m-2",
    "bar": "1e5 Pa",
    "mb": "mbar",
    "J joule": "N m",
    "W watt": "J/s",
    "% percent": "0.01",
    "ppm": "1e-6",
    "ppb": "1e-9",
    "dimensionless unitless fraction": "1",
}
_UNITS = {word.lower(): (words.split()[0], value) for words, value in _DEFINITIONS.items() for word in words.split()}
_PREFIXES = {"": 0, "M": 6, "k": 3, "h": 2, "d": -1, "c": -2, "m": -3, "u": -6, "μ": -6, "n": -9}
_PREFIXES |= {"mega": 6, "kilo": 3, "hecto": 2, "deci": -1, "centi": -2, "milli": -3, "micro": -6, "nano": -9}
_TERM = re.compile(r"(?P<number>\d+(?:\.\d+)?(?:[eE]-?\d+)?)|(?P<word>[^\W\d_]+|%)(?P<power>-?\d)?|[^\s.*()·_]")


def are_same_units(first: str, second: str) -> bool | None:
    """Whether the two mean one unit, or None if they are spelled differently and one of them is unknown."""
    first, second = _plain(first), _plain(second)
    if first.lower() == second.lower():
        return True
    try:
        powers, others = _powers(first), _powers(second)
    except (KeyError, ValueError):
        return None
    return all(math.isclose(powers[base], others[base], abs_tol=1e-9) for base in {*powers, *others})


def _plain(units: str) -> str:
    units = unicodedata.normalize("NFKC", units).strip().replace("\N{MINUS SIGN}", "-")
    units = re.sub(r"(?i)(degrees?|deg|°)[ _.]*", "deg", units)
    return re.sub(r"\*\*|\^", "", units.replace(" per ", "/"))


def _powers(units: str) -> dict[str, float]:
    """The power of each base unit, and that of 10. A KeyError means that a term is unknown."""
    powers: dict[str, float] = defaultdict(float)
    for number, part in enumerate(units.split("/")):
        sign = -1 if number else 1
        for term in _TERM.finditer(part):
            factor = {"10": math.log10(float(term["number"]))} if term["number"] else _of_word(term["word"] or "")
            for base, power in factor.items():
                powers[base] += sign * int(term["power"] or 1) * power
    return powers


def _of_word(word: str) -> dict[str, float]:
    for singular in word, word.removesuffix("s"):
        for prefix, exponent in _PREFIXES.items():
            if singular.startswith(prefix) and (unit := _UNITS.get(singular.removeprefix(prefix).lower())):
                symbol, definition = unit
                powers = _powers(definition) if definition else defaultdict(float, {symbol: 1.0})
                powers["10"] += exponent
                return powers
    raise KeyError(word)
