"""Genetic variants: the names that they give to features, and finding a model's variants in another file.

A name holds both alleles, as in ``rs123_A(/G)`` where A is counted. So whatever compares names compares alleles too.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pca_gpu.core.features import ABSENT, Absence, Places
from pca_gpu.sources.read_options import listing, option

UNKNOWN = ("0", ".")  # PLINK's marks for an id that is not given, or an allele that no sample has
NAME = re.compile(r"(?P<key>.+)_(?P<counted>[^_]+)\(/(?P<other>.+)\)")
NUMBERED_LOCUS = re.compile(r"(.+:\d+)#\d+")
COMPLEMENTS = str.maketrans("ACGT", "TGCA")
ABSENCE = Absence(
    kind="variants that the model uses",
    effect="They count as missing calls.",
    remedy=f"Use the same ids in both files, or fit on the variants that they share, with {option('columns')}.",
    most_share=0.8,  # two genotyping arrays often share under half
)


class Variant(NamedTuple):
    chromosome: str  # without "chr"
    id: str
    position: str
    counted: str
    other: str

    @property
    def locus(self) -> str:
        return f"{self.chromosome}:{self.position}"


def names_of(variants: Sequence[Variant]) -> list[str]:
    """A name for each variant, all different."""
    keys = _keys(variants)
    return [f"{key}_{variant.counted}(/{variant.other})" for key, variant in zip(keys, variants, strict=True)]


def _keys(variants: Sequence[Variant]) -> list[str]:
    """Each variant's id or, if that is missing or shared, its locus. Any that are still alike get numbers."""
    keys = [variant.id for variant in variants]
    n_with_id = Counter(keys)
    if len(n_with_id) == len(keys) and n_with_id.keys().isdisjoint(UNKNOWN):
        return keys
    alike = defaultdict(list)
    for place, variant in enumerate(variants):
        if variant.id in UNKNOWN or n_with_id[variant.id] > 1:
            alike[variant.locus, frozenset((variant.counted, variant.other))].append(place)
    for (locus, _), places in alike.items():
        for number, place in enumerate(places, start=1):
            keys[place] = locus if len(places) == 1 and locus not in n_with_id else f"{locus}#{number}"
    return keys


def matched(
    names: Sequence[str], variants: Sequence[Variant], label: str, excluded: Container[int] = ()
) -> tuple[Places, NDArray[np.bool_]]:
    """The place of each name among the `variants` of the file `label`, or `ABSENT`; and whether it is swapped there."""
    own_keys = _keys(variants)
    by_key = defaultdict(list)  # by id and by locus, since which of them makes a name depends on the whole file
    for place, variant in enumerate(variants):
        if place not in excluded:
            for key in {variant.id, variant.locus}:
                by_key[key].append(place)

    places = np.full(len(names), ABSENT, np.intp)
    is_swapped = np.zeros(len(names), bool)
    faults = defaultdict(list)
    for feature, name in enumerate(names):
        if not (wanted := NAME.fullmatch(name)):
            raise ValueError(
                f"The model's feature {name!r} is not named like a variant, such as 'rs123_A(/G)', so its alleles "
                f"cannot be checked against {label}. Fit the model on a .bed file."
            )
        key, counted, other = wanted.groups()
        numbered = NUMBERED_LOCUS.fullmatch(key)  # whose number tells only the order in one file
        candidates = by_key.get(numbered[1] if numbered and key not in by_key else key, [])
        same = [place for place in candidates if _has_alleles(variants[place], counted, other)]
        if len(counted) != len(other):
            # At one locus, AT/A and A/AT may be a deletion and an insertion. Only an id can tell that they are one.
            candidates = [place for place in candidates if _has_own_id(variants[place], own_keys[place], key)]
        found = same or [place for place in candidates if _has_alleles(variants[place], other, counted)]
        found = [place for place in found if own_keys[place] == key] or found
        if len(found) == 1:
            places[feature] = found[0]
            is_swapped[feature] = not same
        elif found:
            faults["are there more than once"].append(name)
        elif any(
            variants[place].id == key or _is_other_strand(variants[place], counted, other) for place in candidates
        ):
            faults["have other alleles, as if from the other strand"].append(name)

    if faults:
        counts = "; ".join(f"{len(some):,} {fault} ({listing(some, 3)})" for fault, some in faults.items())
        raise ValueError(
            f"{label} does not match the model. Of its {len(names):,} variants, {counts}. "
            f"Harmonise the files, or leave those out of this one by their ids, with {option('exclude')}."
        )
    if finding := ABSENCE.finding(label, names, places == ABSENT):
        warnings.warn(finding, stacklevel=2)
    if is_swapped.any():
        warnings.warn(
            f"{label} has the alleles of {is_swapped.sum():,} variants the other way round, so the model's allele was "
            "counted instead. For A/T and C/G variants that is right only if both files are of the same strand.",
            stacklevel=2,
        )
    return places, is_swapped


def _has_own_id(variant: Variant, own_key: str, key: str) -> bool:
    """Whether the key is an id that this variant alone has, and that is more than its locus written out."""
    return variant.id == own_key == key and not key.endswith(f":{variant.position}")


def _is_other_strand(variant: Variant, counted: str, other: str) -> bool:
    return {variant.counted, variant.other} == {counted.translate(COMPLEMENTS), other.translate(COMPLEMENTS)}


def _has_alleles(variant: Variant, counted: str, other: str) -> bool:
    """Whether no allele differs. One that is unknown on either side may be any but the variant's second allele."""
    if (variant.counted, variant.other) == (counted, other):
        return True
    pairs = (variant.counted, counted), (variant.other, other)
    agree = all(first == second or first in UNKNOWN or second in UNKNOWN for first, second in pairs)
    crossed = {variant.counted} & {other} | {variant.other} & {counted}
    return agree and crossed <= set(UNKNOWN)
