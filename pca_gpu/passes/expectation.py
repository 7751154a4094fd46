"""The passes of EM, which find what is expected of the rows' hidden scores."""

import operator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.backends.systems import Solved, packing
from pca_gpu.core.arrays import Array, Block, Floats, to_host
from pca_gpu.core.maps import Centring
from pca_gpu.passes import executors
from pca_gpu.passes.rows import Rows

LEAST_PIECE_ROWS = 128  # so that adding a piece's sums to the total is cheap beside forming them
PIECE_COPIES = 3  # of a piece's cells, while it is worked on


def n_terms(rank: int) -> int:
    """How many sums each column's regression takes: its packed matrix, and its right side."""
    return (rank + 1) * (rank + 4) // 2


@dataclass(frozen=True, eq=False)
class Guess:
    """EM's current model: a centred and scaled row is ``scores @ loadings`` plus noise, for standard normal scores."""

    centring: Centring
    loadings: Floats  # orthogonal rows
    noise: Floats  # its variance in each column
    real: np.dtype  # to multiply in

    @cached_property
    def factors(self) -> tuple[Array, Array]:
        """The loadings over the noise, and the packed products of each column's, likewise."""
        layout = packing(len(self.loadings))
        scaled = (self.loadings / np.sqrt(self.noise)).astype(self.real)
        return (self.loadings / self.noise).astype(self.real), scaled[layout.rows] * scaled[layout.columns]


@dataclass(frozen=True)
class Expected:
    """Weighted sums for each column's regression on 1 and the scores, over the rows that have that column."""

    products: Array  # of the regressors, packed
    rights: Array  # of each regressor times the cell
    of_all_rows: Array  # `products` for a column with no gaps

    def __add__(self, other: "Expected") -> "Expected":
        return Expected(*map(operator.add, vars(self).values(), vars(other).values()))


def expected(rows: Rows, guess: Guess) -> Expected:
    """One pass: the E-step."""
    state_bytes = 8 * n_terms(len(guess.loadings)) * rows.source.n_features
    return executors.reduce(rows, partial(_expected, guess), operator.add, state_bytes)


def filled_product(rows: Rows, centring: Centring, vectors: Floats) -> Floats:
    """One pass: ``vectors @ Z.T @ Z`` for the centred rows with zeros in their gaps, in the precision of `vectors`."""
    return executors.reduce(rows, partial(_filled_product, centring, vectors), operator.add, 2 * vectors.nbytes)


def _piece_rows(backend: Backend, row_bytes: int) -> int:
    least = min(LEAST_PIECE_ROWS, backend.block_bytes // row_bytes)
    return max(1, least, backend.panel_bytes // PIECE_COPIES // row_bytes)


def _without_gaps(piece: Block, centring: Centring, real: np.dtype, backend: Backend) -> tuple[Array, Array]:
    """The centred rows with zeros in their gaps, unweighted, and which cells are not gaps."""
    cells = backend.panel(Block(piece.values), centring, real)
    is_present = cells == cells  # only NaN differs from itself
    bits = cells.view(f"i{cells.itemsize}")
    bits *= is_present  # which clears the gaps without a branch that scattered gaps would keep mispredicting
    return cells, is_present


def _filled_product(centring: Centring, vectors: Floats, rows: Rows) -> Floats:
    backend = rows.backend
    real = vectors.dtype
    centring = centring.moved(backend.put)
    on_device = backend.put(vectors)

    def add(total: Array, piece: Block) -> Array:
        cells, _ = _without_gaps(piece, centring, real, backend)
        scores = backend.multiply(on_device, cells.T)
        if piece.weights is not None:
            scores *= backend.xp.asarray(piece.weights, real)
        total += backend.multiply(scores, cells)
        return total

    start = partial(backend.xp.zeros, vectors.shape)
    piece_rows = _piece_rows(backend, real.itemsize * vectors.shape[1])
    parts = backend.fold(rows.kept_blocks(), start, add, piece_rows, state_bytes=12 * vectors.size)
    return to_host(backend.merged(operator.add, parts)) if parts else np.zeros(vectors.shape)


def _expected(guess: Guess, rows: Rows) -> Expected:
    backend = rows.backend
    xp = backend.xp
    rank, n_features = guess.loadings.shape
    n_products = n_terms(rank) - (rank + 1)
    centring = guess.centring.moved(backend.put)
    loadings, pairs = map(backend.put, guess.factors)

    def start() -> Expected:
        return Expected(xp.zeros((n_products, n_features)), xp.zeros((rank + 1, n_features)), xp.zeros(n_products))

    def add(total: Expected, piece: Block) -> Expected:
        cells, is_present = _without_gaps(piece, centring, guess.real, backend)
        present = is_present.astype(guess.real)
        # Each row's scores, given the cells that it has, are normal with this precision matrix.
        precisions = backend.multiply(pairs, present.T).astype(np.float64, copy=False)
        precisions[packing(rank).diagonal] += 1
        rights = backend.multiply(loadings, cells.T).astype(np.float64, copy=False)
        products = _expected_products(backend.solved(precisions, rights), guess.real, backend)
        if piece.weights is not None:
            products *= xp.asarray(piece.weights, guess.real)
        total.products[...] += backend.multiply(products, present)
        total.rights[...] += backend.multiply(products[: rank + 1], cells)
        total.of_all_rows[...] += products.sum(axis=1, dtype=np.float64)
        return total

    piece_rows = _piece_rows(backend, guess.real.itemsize * max(n_features, n_products))
    parts = backend.fold(rows.kept_blocks(), start, add, piece_rows, state_bytes=12 * n_products * n_features)
    total = backend.merged(operator.add, parts) if parts else start()
    return total if rows.is_whole else Expected(*map(to_host, vars(total).values()))


def _expected_products(solved: Solved, real: np.dtype, backend: Backend) -> Array:
    """For each row, the mean of the packed outer product of ``[1, *scores]``."""
    scores = solved.solutions.astype(real)
    rank, n_rows = scores.shape
    products = backend.xp.empty((1 + rank + len(solved.inverses), n_rows), real)
    products[0] = 1
    products[1 : 1 + rank] = scores
    of_scores = products[1 + rank :]
    of_scores[...] = solved.inverses
    for number, first in enumerate(packing(rank).diagonal):
        of_scores[first : first + rank - number] += scores[number] * scores[number:]
    return products
