"""Stand-ins for held rows, which have their mean and scatter matrix and tell nothing more about them.

They are the centred rows times a random rotation, which is then forgotten.
"""

from collections.abc import Iterator

import numpy as np

from pca_gpu.backends.cpu.plain import deviations
from pca_gpu.core.accuracy import accuracy_for
from pca_gpu.core.arrays import Floats
from pca_gpu.sources.held import HeldRows, HeldSource

CHUNK_BYTES = 128 << 20  # of stand-ins, which take one pass over the rows
CHUNKS_IN_ROOM = 4  # the stand-ins, the rows that are read, their deviations and a product
ROTATION_COPIES = 4  # of an n x n matrix, while it is made
ROUNDING_SHARE = 0.01  # of the tolerance, that may go to adding the mean back in float64


def mixed(rows: HeldRows, weights: Floats) -> tuple[HeldRows, Floats] | None:
    """The stand-ins and their weights. None if the rows have gaps, are too large, or would lose digits."""
    source = HeldSource(rows)
    n_mixed = int(np.count_nonzero(weights))
    dense_bytes = 0 if source.density is None else 8 * n_mixed * rows.n_features
    if max(dense_bytes, 8 * ROTATION_COPIES * rows.n_rows**2) > rows.room:
        return None
    nothing = HeldRows(rows.n_features, rows.room - rows.bytes_in_memory)
    if not n_mixed:
        return nothing, np.empty(0)
    chunk_rows = max(1, min(CHUNK_BYTES, rows.room // CHUNKS_IN_ROOM) // (8 * rows.n_features))
    origin = _row(source, int(weights.argmax()))

    def shifted() -> Iterator[tuple[slice, Floats]]:
        return ((block.rows, deviations(block.values, origin)) for block in source.blocks(chunk_rows))

    shares = weights / weights.sum()
    offset = sum(shares[place] @ values for place, values in shifted())
    spread = np.sqrt(sum(shares[place] @ (values - offset) ** 2 for place, values in shifted()))
    rounding = np.finfo(np.float64).eps * np.abs(origin + offset)
    if not ((spread == 0) | (rounding <= ROUNDING_SHARE * accuracy_for(source.dtype).tolerance * spread)).all():
        return None  # which a NaN leads to as well

    new_weights = np.diff(np.linspace(0, weights.sum(), n_mixed + 1))
    mixes = _mixes(weights, new_weights)
    chunks = (
        origin + (offset + sum(mixes[start : start + chunk_rows, place] @ values for place, values in shifted()))
        for start in range(0, n_mixed, chunk_rows)
    )
    return nothing.extended(chunks), new_weights


def _row(source: HeldSource, number: int) -> Floats:
    block = next(block for block in source.blocks(1) if block.start == number)
    return deviations(block.values, np.zeros(source.n_features))[0]


def _mixes(weights: Floats, new_weights: Floats) -> Floats:
    """The matrix that turns rows into centred ones with the same weighted scatter."""
    counted = weights > 0
    roots = np.sqrt(weights[counted])
    new_roots = np.sqrt(new_weights)
    mixes = np.zeros((len(new_weights), len(weights)))
    mixes[:, counted] = (_random_complement(new_roots) / new_roots[:, None]) @ (_random_complement(roots).T * roots)
    return mixes


def _random_complement(vector: Floats) -> Floats:
    """Orthonormal columns that are orthogonal to `vector`. No seed is used, or the mixing could be undone."""
    random = np.random.default_rng().standard_normal((len(vector), len(vector) - 1))
    basis, triangle = np.linalg.qr(np.column_stack([vector, random]))
    return (basis * np.sign(triangle.diagonal()))[:, 1:]
