"""The leading eigenpairs of a positive semi-definite operator, by block Lanczos with thick restarts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pca_gpu.arrays import Floats
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs

BLOCK = 16
Operator = Callable[[Floats], Floats]  # applied to each row


class NotConvergedError(RuntimeError):
    """The iteration would take more steps or more memory than it may."""


def basis_size(n_wanted: int, block: int = BLOCK) -> int:
    """How many vectors are held before a restart."""
    return 3 * n_wanted + 16 * max(BLOCK, block // 4)


def fewest_steps(n_wanted: int) -> float:
    """Steps for a spectrum that falls off well."""
    return 9 + 0.2 * n_wanted


def most_steps(n_wanted: int) -> float:
    """Steps for a spectrum that is nearly flat."""
    return 30 + 0.6 * n_wanted


@dataclass
class Budget:
    """What an iteration may spend. `steps` is what the alternative to it would cost."""

    steps: float
    vectors: float = np.inf
    cheap_steps: bool = False  # whether a convergence check costs more than a step
    spent: int = field(default=0, init=False)

    def check_pace(self, history: list[tuple[int, float]], n_wanted: int) -> None:
        """Give up early if the digits still missing, at each step in `history`, fall too slowly."""
        (now, missing), earlier = history[-1], [entry for entry in history if entry[0] <= history[-1][0] - 2]
        slow = False
        if earlier and earlier[-1][0] >= history[0][0] + 1 + n_wanted / BLOCK:
            then, missing_then = earlier[-1]
            pace = max((missing_then - missing) / (now - then), 0.03)
            slow = missing / (2 * pace) > self.steps  # Lanczos speeds up as it goes
        if slow or self.spent > 2 * self.steps:
            raise NotConvergedError(f"{self.spent} passes did not separate the components")


class _Basis:
    """Orthonormal rows, and the lower triangle of the operator projected on them."""

    def __init__(self, size: int, most: float) -> None:
        self._rows, self._projected, self._most, self.count = np.empty((0, size)), np.empty((0, 0)), most, 0

    @property
    def rows(self) -> Floats:
        return self._rows[: self.count]

    def extend(self, new: Floats, images: Floats, capacity: int) -> Floats:
        """Add rows, given what the operator makes of them, and return the part of that outside the basis."""
        start, end = self.count, self.count + len(new)
        if end > len(self._rows):
            if capacity > self._most:
                raise NotConvergedError("The components asked for need more memory than memory_limit allows")
            self._rows = np.pad(self.rows, ((0, capacity - start), (0, 0)))
            self._projected = np.pad(self._projected[:start, :start], (0, capacity - start))
        self._rows[start:end], self.count = new, end
        self._projected[start:end, :end] = images @ self.rows.T
        return images - self._projected[start:end, :end] @ self.rows

    def ritz_pairs(self) -> tuple[Floats, Floats]:
        """Descending estimates of the eigenvalues, and how each one's vector mixes the rows."""
        values, mixes = np.linalg.eigh(self._projected[: self.count, : self.count])
        return np.maximum(values[::-1], 0), np.ascontiguousarray(mixes[:, ::-1].T)

    def restart(self, values: Floats, mixes: Floats) -> None:
        kept = len(values)
        self._rows[:kept], self._projected[:kept, :kept], self.count = mixes @ self.rows, np.diag(values), kept


def leading_eigenpairs(
    apply: Operator,
    n_wanted: Callable[[Floats], int],
    tolerance: Callable[[Floats], float],
    locked: Floats,
    rng: np.random.Generator,
    budget: Budget,
    block: int = BLOCK,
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
    wanted, next_check, probes, history = 1, 0, None, []
    while True:
        images = _without(apply(_without(new, [locked])), [locked])
        budget.spent += 1
        probes = images if probes is None else probes
        outside = basis.extend(new, images, min(room, max(basis.count, basis_size(wanted, block)) + block))

        if budget.spent >= next_check or basis.count >= min(room, basis_size(wanted, block)):
            values, mixes = basis.ritz_pairs()
            wanted = min(n_wanted(values), room)
            found, newest = values[:wanted], mixes[:wanted, -len(new) :]
            # Only the newest block's images leave the basis, so they alone make up every residual.
            outside = _without(outside, [basis.rows])
            residuals = np.sqrt(np.abs(((newest @ (outside @ outside.T)) * newest).sum(axis=1)))
            allowed = np.maximum(tolerance(found) * found, EIGH_ERROR * values[0])
            if basis.count == room or (wanted <= basis.count and (residuals <= allowed).all()):
                break
            history.append((budget.spent, float(np.log10((residuals / np.maximum(allowed, 1e-300)).max(initial=1)))))
            budget.check_pace(history, wanted)
            if budget.cheap_steps:  # no step gains much more than a digit
                next_check = budget.spent + int(np.clip(history[-1][1], 1, 8))

        new = _orthonormal(outside[: room - basis.count], [locked, basis.rows], rng)
        if basis_size(wanted, block) <= basis.count < room - len(new):
            kept = wanted + max(wanted // 2, 3 * BLOCK)
            basis.restart(values[:kept], mixes[:kept])

    if basis.count < room and _may_hide_copies(found, allowed, block):
        return leading_eigenpairs(apply, n_wanted, tolerance, locked, rng, budget, block=wanted)
    vectors = mixes[: wanted + BLOCK] @ basis.rows
    # What these leave of the first, random block's images measures the rest (Hutchinson's estimate).
    rest = float(np.linalg.norm(_without(probes, [vectors])) * np.sqrt(room / len(probes)))
    return Eigenpairs(found, vectors[:wanted], residuals + EIGH_ERROR * values[0], values[wanted : len(vectors)], rest)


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
        if sizes[0] > 0.01:
            return rows
