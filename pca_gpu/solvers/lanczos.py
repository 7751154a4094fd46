"""The leading eigenpairs of a positive semi-definite operator, by block Lanczos with thick restarts.

The restarts are those of Wu and Simon ("Thick-restart Lanczos method for large symmetric eigenvalue problems", 2000).
The long vectors stay on the back end's device. The small matrices of their products are worked on by the host.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.core import linalg
from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import TINY, Array, Floats, beside, namespace, to_host
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.core.linalg import Eigenpairs

BLOCK = 16  # vectors in a step
RESOLVED = 1e-2  # the relative residual at which an eigenvalue has come clear of the others
FIRST_CHECK = 2  # steps; no iteration ends sooner
FIRST_FORECAST = 5  # steps; before this, the pace says little about the end
PACE_STEPS = 3  # the fewest over which the pace is measured
LEAST_PACE = 1 / 32  # eigenvalues resolved in a step, for each of its vectors: a stall is not taken to last
SPEED_UP = 2  # Lanczos gains pace as it goes, so the rest is taken to go this much faster
MOST_OVERRUN = 2  # times the budget, for an iteration whose end always seems near
LEAST_SPARE = 3 * BLOCK  # vectors that a restart keeps beyond those wanted, which speed up the last of them
COPY_MARGIN = 10  # times the residual allowed; eigenvalues this close may be copies of one
# For rows of unit length:
DEPENDENT_GRAM = 1e-12  # an eigenvalue of their Gram matrix under this is too inexact to divide by
LACKING_SIZE = 1e-14  # a singular value under this is only rounding
WELL_CONDITIONED = 0.01  # with no eigenvalue under this, one round leaves them orthonormal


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


def basis_size(n_wanted: int, block: int = BLOCK) -> int:
    """How many vectors are held before a restart."""
    return 3 * n_wanted + 16 * max(BLOCK, block // 4)


@dataclass
class Budget:
    """The steps that an iteration may take. It also says when to check on the iteration, and when to give it up."""

    steps: float  # what the alternative to it would cost
    vectors: float = np.inf  # that fit in memory
    foreseen: float = 0  # steps that the plan counted on; a slow pace within them is no reason to give up
    spent: int = field(default=0, init=False)  # steps

    def start(self) -> None:
        """Begin an iteration. Steps already spent still count."""
        self._started_at = self.spent
        self._next_check = self.spent + FIRST_CHECK
        self._resolved_at = {self.spent: 0}  # how many eigenvalues were resolved, by the step of each check

    @property
    def check_is_due(self) -> bool:
        return self.spent >= self._next_check

    def review(self, values: Floats, residuals: Floats, allowed: Floats, n_wanted: int, block: int) -> None:
        """Set the next check of an unfinished iteration, or give it up if its end is too far off.

        The arrays have an entry for each wanted eigenvalue that has an estimate.
        """
        n_resolved = int(np.count_nonzero(residuals <= np.maximum(RESOLVED * values, allowed)))
        steps_left = self._steps_left(n_resolved, n_wanted, block)
        is_too_slow = steps_left > self.steps and self.spent > self.foreseen
        if is_too_slow or self.spent > MOST_OVERRUN * self.steps:
            raise NotConvergedError(f"{self.spent} passes did not separate the components")
        self._resolved_at[self.spent] = n_resolved
        # The next check is after one step for each digit that the residuals lack, since a step seldom gains more.
        digits_left = np.log10((residuals / np.maximum(allowed, TINY)).max(initial=1))
        longest = PACE_STEPS if self._age < FIRST_FORECAST else self._age
        self._next_check = self.spent + int(np.clip(digits_left, 1, longest))

    @property
    def _age(self) -> int:
        return self.spent - self._started_at

    def _steps_left(self, n_resolved: int, n_wanted: int, block: int) -> float:
        """A forecast from the pace at which eigenvalues were resolved lately; 0 while it is too early to tell."""
        if self._age < FIRST_FORECAST:
            return 0.0
        earlier = max(step for step in self._resolved_at if step <= self.spent - PACE_STEPS)
        pace = (n_resolved - self._resolved_at[earlier]) / (self.spent - earlier)
        return (n_wanted - n_resolved) / max(pace, LEAST_PACE * block) / SPEED_UP


class _Basis:
    """Orthonormal rows, and the lower triangle of the operator projected on them."""

    def __init__(self, backend: Backend, size: int, most_rows: float) -> None:
        self.count = 0
        self._backend = backend
        self._most_rows = most_rows
        self._rows = backend.xp.empty((0, size))
        self._projected = np.empty((0, 0))
        self._coupled = 0  # the first row that the next block's images have a part along

    @property
    def rows(self) -> Array:
        return self._rows[: self.count]

    def extend(self, new: Array, images: Array, capacity: int) -> Array:
        """Add rows, given what the operator makes of them, and return the part of that outside the basis."""
        start = self.count
        end = start + len(new)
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
        if capacity > self._most_rows:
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
        """Keep only these Ritz pairs."""
        kept = len(values)
        self._rows[:kept] = self.mixed(mixes)
        self._projected[:kept, :kept] = np.diag(values)
        self.count = kept
        self._coupled = 0


def leading_eigenpairs(
    operator: Operator, goal: Goal, rng: np.random.Generator, budget: Budget, block: int = BLOCK
) -> Eigenpairs:
    """The eigenpairs that `goal` asks for, or else `NotConvergedError` once `budget` gives the iteration up.

    Each step applies the operator to the newest block of vectors. What is new in their images is the next block.
    """
    locked = operator.locked
    size = locked.shape[1]
    dimension = size - len(locked)  # of the space to search
    basis = _Basis(operator.backend, size, budget.vectors)
    new = _orthonormal(operator.backend.put(rng.standard_normal((min(block, dimension), size))), [locked], rng)
    n_wanted = 1
    first_images = None
    unit = 0.0  # a power of two near the largest eigenvalue, which keeps the squares of the images in range
    budget.start()
    while True:
        images = _without(operator.apply(_without(new, [locked])), [locked])
        budget.spent += 1
        unit = unit or 2.0 ** int(np.frexp(float(abs(images).max()))[1])
        images = images / unit
        if first_images is None:
            first_images = images

        capacity = min(dimension, max(basis.count, basis_size(n_wanted, block)) + block)
        outside = basis.extend(new, images, capacity)
        n_left = dimension - basis.count
        new = _orthonormal(outside[:n_left], [locked, basis.rows], rng) if n_left else new[:0]

        if budget.check_is_due or basis.count >= min(dimension, basis_size(n_wanted, block)):
            values, mixes = basis.ritz_pairs()
            n_wanted = min(goal.n_wanted(values * unit), dimension)
            found = values[:n_wanted]
            # Only the newest block's images leave the basis, so they alone make up every residual.
            residuals = np.linalg.norm(mixes[:n_wanted, -len(images) :] @ to_host(outside @ new.T), axis=1)
            allowed = np.maximum(goal.tolerance(found * unit) * found, EIGH_ERROR * values[0])
            if not n_left or (n_wanted <= basis.count and (residuals <= allowed).all()):
                break
            budget.review(found, residuals, allowed, n_wanted, block)

        # A full basis was checked just now. It is restarted, unless one more block completes the space.
        if basis_size(n_wanted, block) <= basis.count < dimension - len(new):
            n_kept = n_wanted + max(n_wanted // 2, LEAST_SPARE)
            basis.restart(values[:n_kept], mixes[:n_kept])

    if basis.count < dimension and _may_hide_copies(found, allowed, block):
        return leading_eigenpairs(operator, goal, rng, budget, block=n_wanted)
    vectors = basis.mixed(mixes[: n_wanted + BLOCK])
    # What these leave of the first, random block's images measures the rest (Hutchinson's estimate).
    rest_norm = np.sqrt(float((_without(first_images, [vectors]) ** 2).sum()) * dimension / len(first_images))
    return Eigenpairs(
        values=found * unit,
        vectors=vectors[:n_wanted],
        uncertainty=(residuals + EIGH_ERROR * values[0]) * unit,
        later=values[n_wanted : len(vectors)] * unit,
        rest_norm=rest_norm * unit,
    )


def _may_hide_copies(values: Floats, allowed: Floats, block: int) -> bool:
    """Whether copies of a repeated eigenvalue may be missing, since a block finds no more than it has vectors."""
    # The ends of each run of `block` values. A run of equal ones matters if a smaller value was kept after it.
    first = values[: max(0, len(values) - block)]
    last = values[block - 1 : -1]
    margin = COPY_MARGIN * allowed[: len(first)]
    return bool(((first - last <= margin) & (last - values[-1] > margin)).any())


def _without(rows: Array, bases: list[Array]) -> Array:
    """`rows`, less their parts along the orthonormal rows of each basis."""
    for basis in bases:
        if len(basis):
            rows = rows - (rows @ basis.T) @ basis
    return rows


def _orthonormal(rows: Array, bases: list[Array], rng: np.random.Generator) -> Array:
    """As many orthonormal rows, orthogonal to `bases`. Random ones replace directions that `rows` lacks."""
    xp = namespace(rows)
    while True:
        norms = xp.sqrt((rows * rows).sum(axis=1, keepdims=True))
        rows = _without(rows / xp.maximum(norms, TINY), bases)
        sizes, mixes = linalg.eigh(to_host(rows @ rows.T))
        if sizes[0] <= DEPENDENT_GRAM:  # rare enough to leave to the host
            vectors, sizes, _ = linalg.thin_svd(to_host(rows).T)
            lacking = sizes < LACKING_SIZE
            vectors[:, lacking] = rng.standard_normal((np.count_nonzero(lacking), rows.shape[1])).T
            rows = beside(rows, vectors.T.copy())
            continue
        rows = beside(rows, (mixes / np.sqrt(sizes)).T) @ rows
        removed = len(rows) - sizes.sum()  # what was taken out brings in the bases' own rounding, which must not grow
        if sizes[0] > max(WELL_CONDITIONED, 4 * removed):
            return rows
