"""The places in an AnnData that scanpy's arguments name: what to read, and where the results go."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pca_gpu.sources.gene_matrix import GeneMatrix, gene_names


class Place(NamedTuple):
    """A place in an AnnData: ``adata.X``, or an item such as ``adata.layers["counts"]``."""

    attribute: str
    key: str = ""


class Keys(NamedTuple):
    """The keys of the results in `obsm`, `varm` and `uns`."""

    scores: str = "X_pca"
    loadings: str | None = "PCs"  # None if they are not to be written
    summary: str = "pca"


def place_of(reference: Any, argument: str, attributes: tuple[str, ...]) -> Place:
    """The place that text such as "layers.counts", or an accessor such as ``A.layers["counts"]``, refers to."""
    place = Place(*reference.split(".", 1)) if isinstance(reference, str) else _place_of_accessor(reference)
    if place is None or place.attribute not in attributes or (place.attribute == "X") == bool(place.key):
        forms = " or ".join(repr(name if name == "X" else f"{name}.NAME") for name in attributes)
        raise ValueError(f"`{argument}` takes {forms}, or the same as an accessor, but got {reference!r}.")
    return place


def is_reference(value: object) -> bool:
    return isinstance(value, str) or type(value).__module__.startswith("anndata.acc")


def _place_of_accessor(reference: Any) -> Place | None:
    if not is_reference(reference):
        return None
    from anndata import acc  # only from AnnData 0.13 on, as are its objects

    # A scope, as in A.raw.X, refers to another table of genes.
    match reference:
        case acc.LayerAcc(k=None, scope=None):
            return Place("X")
        case acc.LayerAcc(k=key, scope=None):
            return Place("layers", key)
        case acc.MultiAcc(dim=axis, k=key, scope=None):
            return Place(f"{axis}m", key)
        case acc.AdRef(acc=acc.MetaAcc(dim=axis, scope=None), idx=column):
            return Place(axis, column)
    return None


def input_place(use: Any, layer: str | None, obsm: str | None) -> Place:
    if sum(given is not None for given in (use, layer, obsm)) > 1:
        raise TypeError("Pass only one of `use`, `layer` and `obsm`.")
    if layer is not None:
        return Place("layers", layer)
    if obsm is not None:
        return Place("obsm", obsm)
    return Place("X") if use is None else place_of(use, "use", ("X", "layers", "obsm"))


def cells_at(adata: Any, place: Place) -> GeneMatrix:
    if place.attribute == "obsm":
        if place.key not in adata.obsm:
            raise ValueError(f"adata.obsm has no array {place.key!r}. It has {list(adata.obsm)}.")
        return GeneMatrix(adata.obsm[place.key], names=None)
    layers = list(filter(None, adata.layers))
    if place.attribute == "layers" and place.key not in layers:
        raise ValueError(f"adata has no layer {place.key!r}. Its layers are {layers}.")
    matrix = adata.layers[place.key] if place.key else adata.X
    if matrix is None:
        raise ValueError(f"adata.X is empty. Pass one of the layers {layers} as `layer`.")
    return GeneMatrix(matrix, gene_names(adata), is_logged=not place.key and "log1p" in adata.uns)


def output_keys(out: Any, key_added: str | None) -> Keys:
    if isinstance(out, bool):
        return Keys(key_added, key_added, key_added) if key_added else Keys()
    if key_added is not None:
        raise TypeError("Pass either `out` or `key_added`, not both.")
    if not isinstance(out, Mapping):
        key = place_of(out, "out", ("obsm",)).key
        return Keys(key, key, key)
    if "embedding" not in out or not out.keys() <= {"embedding", "loadings"}:
        raise TypeError(f"A mapping for `out` takes 'embedding' and, if wanted, 'loadings', but got {list(out)}.")
    scores = place_of(out["embedding"], "out['embedding']", ("obsm",)).key
    loadings = place_of(out["loadings"], "out['loadings']", ("varm",)).key if "loadings" in out else None
    return Keys(scores, loadings, Keys().summary if scores == Keys().scores else scores)
