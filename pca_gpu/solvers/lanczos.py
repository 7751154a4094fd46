"""The leading eigenpairs of a positive semi-definite operator, by block Lanczos with thick restarts."""

from collections.abc import Callable

import numpy as np

from pca_gpu.core.arrays import Floats
from pca_gpu.solvers.budget import BLOCK, Budget, NotConvergedError, basis_size
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs

Operator = Callable[[Floats], Floats]  # applied to each row


class _Basis:
    """Orthonormal rows, and the lower triangle of the operator projected on them."""

    def __init__(self, size: int, most: float) -> None:
        self._rows, self._projected, self._most, self.count = np.empty((0, size)), np.empty((0, 0)), most, 0
        self._coupled = 0  # the first row that the next block's images have a part along

    @property
    def rows(self) -> Floats:
        return self._rows[: self.count]

    def extend(self, new: Floats, images: Floats, capacity: int) -> Floats:
        """Add rows, given what the operator makes of them, and return the part of that outside the basis."""
        start, end = self.count, self.count + len(new)
        if end > len(self._rows):
            if capacity > self._most:
                raise NotConvergedError("The components asked for need more memory than memory_limit allows")
            rows, projected = np.empty((capacity, new.shape[1])), np.zeros((capacity, capacity))
            rows[:start], projected[:start, :start] = self.rows, self._projected[:start, :start]
            self._rows, self._projected = rows, projected
        self._rows[start:end], self.count = new, end
        near, self._coupled = slice(self._coupled, end), start
        self._projected[start:end] = 0
        self._projected[start:end, near] = images @ self._rows[near].T
        return images - self._projected[start:end, near] @ self._rows[near]

    def ritz_pairs(self) -> tuple[Floats, Floats]:
        """Descending estimates of the eigenvalues, and how each one's vector mixes the rows."""
        values, mixes = np.linalg.eigh(self._projected[: self.count, : self.count])
        return np.maximum(values[::-1], 0), np.ascontiguousarray(mixes[:, ::-1].T)

    def restart(self, values: Floats, mixes: Floats) -> None:
        kept = len(values)
        self._rows[:kept], self._projected[:kept, :kept], self.count = mixes @ self.rows, np.diag(values), kept
        self._coupled = 0


def leading_eigenpairs(
    apply: Operator,
    n_wanted: Callable[[Floats], int],
    tolerance: Callable[[Floats], float],
    locked: Floats,
    rng: np.random.Generator,
    budget: Budget,
    block: int,
) -> Eigenpairs:
    """The leading eigenpairs in the space orthogonal to the rows of `locked`.

    Both callables get the current estimates. `n_wanted` says how many pairs to find, and `tolerance` how small
    their residuals must be, relative to the values.
    """
    size, room = locked.shape[1], locked.shape[1] - len(locked)
    basis, new = (
        _Basis(size, budget.vectors),
        _orthonormal(rng.standard_normal((min(block, room), size)), [locked], rng),
    )
    wanted, probes, unit = 1, None, 0.0
    budget.start()
    while True:
        images = _without(apply(_without(new, [locked])), [locked])
        unit = unit or 2.0 ** int(np.frexp(np.abs(images).max())[1])  # so that their squares stay in range
        images = images / unit
        budget.spent += 1
        probes = images if probes is None else probes
        outside = basis.extend(new, images, min(room, max(basis.count, basis_size(wanted, block)) + block))
        newest, left = len(new), room - basis.count
        new = _orthonormal(outside[:left], [locked, basis.rows], rng) if left else new[:0]

        if budget.check_is_due or basis.count >= min(room, basis_size(wanted, block)):
            values, mixes = basis.ritz_pairs()
            wanted = min(n_wanted(values * unit), room)
            found = values[:wanted]
            # Only the newest block's images leave the basis, so they alone make up every residual.
            residuals = np.linalg.norm(mixes[:wanted, -newest:] @ (outside @ new.T), axis=1)
            allowed = np.maximum(tolerance(found * unit) * found, EIGH_ERROR * values[0])
            if not left or (wanted <= basis.count and (residuals <= allowed).all()):
                break
            budget.review(found, residuals, allowed, wanted, basis.count, block)

        if basis_size(wanted, block) <= basis.count < room - len(new):
            kept = wanted + max(wanted // 2, 3 * BLOCK)
            basis.restart(values[:kept], mixes[:kept])

    if basis.count < room and _may_hide_copies(found, allowed, block):
        return leading_eigenpairs(apply, n_wanted, tolerance, locked, rng, budget, block=wanted)
    vectors = mixes[: wanted + BLOCK] @ basis.rows
    # What these leave of the first, random block's images measures the rest (Hutchinson's estimate).
    rest = float(np.linalg.norm(_without(probes, [vectors])) * np.sqrt(room / len(probes)))
    doubt, later = residuals + EIGH_ERROR * values[0], values[wanted : len(vectors)]
    return Eigenpairs(found * unit, vectors[:wanted], doubt * unit, later * unit, rest * unit)


def _may_hide_copies(values: Floats, allowed: Floats, block: int) -> bool:
    """A block finds no more copies of a repeated eigenvalue than it has vectors."""
    first, last = values[: max(0, len(values) - block)], values[block - 1 : -1]
    margin = 10 * allowed[: len(first)]
    return bool(((first - last <= margin) & (last - values[-1] > margin)).any())


def _without(rows: Floats, bases: list[Floats]) -> Floats:
    for basis in bases:
        if len(basis):
            rows = rows - (rows @ basis.T) @ basis
    return rows


def _orthonormal(rows: Floats, bases: list[Floats], rng: np.random.Generator) -> Floats:
    """As many orthonormal rows, orthogonal to `bases`. Random ones replace directions that `rows` lacks."""
    while True:
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        rows = _without(rows / np.maximum(norms, 1e-300)[:, None], bases)
        sizes, mixes = np.linalg.eigh(rows @ rows.T)
        if sizes[0] > 1e-12:
            rows = (mixes / np.sqrt(sizes)).T @ rows
        else:  # too near dependence for the Gram matrix
            vectors, sizes, _ = np.linalg.svd(rows.T, full_matrices=False)
            rows = vectors.T.copy()
            rows[sizes < 1e-14] = rng.standard_normal((np.count_nonzero(sizes < 1e-14), rows.shape[1]))
            continue
        removed = len(rows) - sizes.sum()  # what was taken out brings in the bases' own rounding, which must not grow
        if sizes[0] > max(0.01, 4 * removed):
            return rows
