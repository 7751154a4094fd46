"""The leading eigenpairs of a positive semi-definite operator, by block Lanczos with thick restarts.

The long vectors stay on the back end's device. The small matrices of their products are worked on by the host.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.core import linalg
from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import Array, Floats, beside, namespace, to_host
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.solvers.budget import BLOCK, Budget, basis_size
from pca_gpu.solvers.spectrum import Eigenpairs


@dataclass(frozen=True)
class Operator:
    """A matrix that is known only by its products, in the space orthogonal to the rows of `locked`."""

    apply: Callable[[Array], Array]  # to each row
    locked: Array
    backend: Backend


@dataclass(frozen=True)
class Goal:
    """When to stop. Both functions are given the current estimates of the eigenvalues."""

    n_wanted: Callable[[Floats], int]
    tolerance: Callable[[Floats], float]  # for the residuals, relative to the values


class _Basis:
    """Orthonormal rows, and the lower triangle of the operator projected on them."""

    def __init__(self, backend: Backend, size: int, most: float) -> None:
        self.count = 0
        self._backend = backend
        self._most = most
        self._rows = backend.xp.empty((0, size))
        self._projected = np.empty((0, 0))
        self._coupled = 0  # the first row that the next block's images have a part along

    @property
    def rows(self) -> Array:
        return self._rows[: self.count]

    def extend(self, new: Array, images: Array, capacity: int) -> Array:
        """Add rows, given what the operator makes of them, and return the part of that outside the basis."""
        start, end = self.count, self.count + len(new)
        if end > len(self._rows):
            self._grow(capacity)
        self._rows[start:end] = new
        self.count = end
        near = slice(self._coupled, end)
        self._coupled = start
        parts = images @ self._rows[near].T
        self._projected[start:end] = 0
        self._projected[start:end, near] = to_host(parts)
        return images - parts @ self._rows[near]

    def _grow(self, capacity: int) -> None:
        if capacity > self._most:
            raise NotConvergedError("The components asked for need more memory than memory_limit allows")
        rows = self._backend.xp.empty((capacity, self._rows.shape[1]))
        rows[: self.count] = self.rows
        self._rows = rows
        self._projected = np.pad(self._projected[: self.count, : self.count], (0, capacity - self.count))

    def ritz_pairs(self) -> tuple[Floats, Floats]:
        """Descending estimates of the eigenvalues, and how each one's vector mixes the rows."""
        lower = np.tril(self._projected[: self.count, : self.count])
        values, mixes = self._backend.leading_eigh(lower + np.tril(lower, -1).T, None)
        return np.maximum(values, 0), np.ascontiguousarray(to_host(mixes))

    def mixed(self, mixes: Floats) -> Array:
        return beside(self._rows, mixes) @ self.rows

    def restart(self, values: Floats, mixes: Floats) -> None:
        kept = len(values)
        self._rows[:kept] = self.mixed(mixes)
        self._projected[:kept, :kept] = np.diag(values)
        self.count = kept
        self._coupled = 0


def leading_eigenpairs(
    operator: Operator, goal: Goal, rng: np.random.Generator, budget: Budget, block: int = BLOCK
) -> Eigenpairs:
    locked, backend = operator.locked, operator.backend
    size = locked.shape[1]
    room = size - len(locked)
    basis = _Basis(backend, size, budget.vectors)
    new = _orthonormal(backend.put(rng.standard_normal((min(block, room), size))), [locked], rng)
    wanted = 1
    probes = None
    unit = 0.0  # a power of two near the largest eigenvalue, which keeps the squares of the images in range
    budget.start()
    while True:
        images = _without(operator.apply(_without(new, [locked])), [locked])
        unit = unit or 2.0 ** int(np.frexp(float(abs(images).max()))[1])
        images = images / unit
        budget.spent += 1
        probes = images if probes is None else probes
        outside = basis.extend(new, images, min(room, max(basis.count, basis_size(wanted, block)) + block))
        newest = len(new)
        left = room - basis.count
        new = _orthonormal(outside[:left], [locked, basis.rows], rng) if left else new[:0]

        if budget.check_is_due or basis.count >= min(room, basis_size(wanted, block)):
            values, mixes = basis.ritz_pairs()
            wanted = min(goal.n_wanted(values * unit), room)
            found = values[:wanted]
            # Only the newest block's images leave the basis, so they alone make up every residual.
            residuals = np.linalg.norm(mixes[:wanted, -newest:] @ to_host(outside @ new.T), axis=1)
            allowed = np.maximum(goal.tolerance(found * unit) * found, EIGH_ERROR * values[0])
            if not left or (wanted <= basis.count and (residuals <= allowed).all()):
                break
            budget.review(found, residuals, allowed, wanted, basis.count, block)

        if basis_size(wanted, block) <= basis.count < room - len(new):
            kept = wanted + max(wanted // 2, 3 * BLOCK)
            basis.restart(values[:kept], mixes[:kept])

    if basis.count < room and _may_hide_copies(found, allowed, block):
        return leading_eigenpairs(operator, goal, rng, budget, block=wanted)
    vectors = basis.mixed(mixes[: wanted + BLOCK])
    # What these leave of the first, random block's images measures the rest (Hutchinson's estimate).
    rest = np.sqrt(float((_without(probes, [vectors]) ** 2).sum()) * room / len(probes))
    doubt = residuals + EIGH_ERROR * values[0]
    later = values[wanted : len(vectors)]
    return Eigenpairs(found * unit, vectors[:wanted], doubt * unit, later * unit, rest * unit)


def _may_hide_copies(values: Floats, allowed: Floats, block: int) -> bool:
    """A block finds no more copies of a repeated eigenvalue than it has vectors."""
    first, last = values[: max(0, len(values) - block)], values[block - 1 : -1]
    margin = 10 * allowed[: len(first)]
    return bool(((first - last <= margin) & (last - values[-1] > margin)).any())


def _without(rows: Array, bases: list[Array]) -> Array:
    for basis in bases:
        if len(basis):
            rows = rows - (rows @ basis.T) @ basis
    return rows


def _orthonormal(rows: Array, bases: list[Array], rng: np.random.Generator) -> Array:
    """As many orthonormal rows, orthogonal to `bases`. Random ones replace directions that `rows` lacks."""
    xp = namespace(rows)
    while True:
        norms = xp.sqrt((rows * rows).sum(axis=1, keepdims=True))
        rows = _without(rows / xp.maximum(norms, 1e-300), bases)
        sizes, mixes = linalg.eigh(to_host(rows @ rows.T))
        if sizes[0] <= 1e-12:  # too near dependence for the Gram matrix, which is rare enough to leave to the host
            vectors, sizes, _ = linalg.thin_svd(to_host(rows).T)
            lacking = sizes < 1e-14
            vectors[:, lacking] = rng.standard_normal((np.count_nonzero(lacking), rows.shape[1])).T
            rows = beside(rows, vectors.T.copy())
            continue
        rows = beside(rows, (mixes / np.sqrt(sizes)).T) @ rows
        removed = len(rows) - sizes.sum()  # what was taken out brings in the bases' own rounding, which must not grow
        if sizes[0] > max(0.01, 4 * removed):
            return rows
