"""The leading eigenpairs of a positive semi-definite operator, by block Lanczos with thick restarts."""

from collections.abc import Callable

import numpy as np

from pca_gpu.arrays import Floats
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs

BLOCK = 16
Operator = Callable[[Floats], Floats]  # applied to each row


class NotConvergedError(RuntimeError):
    """The iteration used up its steps or its memory."""


def basis_size(n_wanted: int, block: int = BLOCK) -> int:
    """How many vectors are held before a restart."""
    return 3 * n_wanted + 16 * max(BLOCK, block // 4)


def leading_eigenpairs(
    apply: Operator,
    size: int,
    n_wanted: Callable[[Floats], int],
    tolerance: Callable[[Floats], Floats | float],
    rng: np.random.Generator,
    locked: Floats,
    max_vectors: float = np.inf,
    cheap_steps: bool = False,
    block: int = BLOCK,
) -> Eigenpairs:
    """The leading eigenpairs in the space orthogonal to `locked`.

    Both callables get the current estimates. `n_wanted` says how many pairs to find, and `tolerance` how small
    their residuals must be, relative to the values.
    """
    room = size - len(locked)
    basis, projected, used = np.empty((0, size)), np.empty((0, 0)), 0
    new = _orthonormal(rng.standard_normal((min(block, room), size)), [locked], rng)
    wanted, next_check, probes = 1, 0, None
    while True:
        end = used + len(new)
        if end > len(basis):
            capacity = min(room, max(end, basis_size(wanted, block)) + block)
            if capacity > max_vectors:
                raise NotConvergedError(f"{wanted} or more components need more memory than memory_limit allows")
            basis, projected = _grown(basis[:used], (capacity, size)), _grown(projected, (capacity, capacity))
        basis[used:end] = new
        images = _without(apply(_without(new, [locked])), [locked])
        probes = images if probes is None else probes
        projected[used:end, :end] = images @ basis[:end].T
        remainder = images - projected[used:end, :end] @ basis[:end]
        newest, used = slice(used, end), end

        full = used >= basis_size(wanted, block)
        if used >= next_check or full or used == room:
            values, mixes = np.linalg.eigh(projected[:used, :used])
            values, mixes = np.maximum(values[::-1], 0), mixes[:, ::-1].T
            wanted = min(n_wanted(values), room)
            # Only the newest block's images leave the basis, so they alone make up every residual.
            outside = _without(remainder, [basis[:used]])
            last = mixes[:wanted, newest]
            residuals = np.sqrt(np.abs(((last @ (outside @ outside.T)) * last).sum(axis=1)))
            found = values[:wanted]
            allowed = np.maximum(tolerance(found) * found, EIGH_ERROR * values[0])
            if used == room or (wanted <= used and (residuals <= allowed).all()):
                if used < room and _may_hide_copies(found, allowed, block):
                    return leading_eigenpairs(
                        apply, size, n_wanted, tolerance, rng, locked, max_vectors, cheap_steps, wanted
                    )
                vectors = mixes[: wanted + BLOCK] @ basis[:used]
                # What these leave of the first, random block's images measures the rest (Hutchinson's estimate).
                rest = np.linalg.norm(_without(probes, [vectors])) * np.sqrt(room / len(probes))
                uncertainty = residuals + EIGH_ERROR * values[0]
                return Eigenpairs(found, vectors[:wanted], uncertainty, values[wanted : len(vectors)], float(rest))
            if cheap_steps:  # a check costs several steps, and no step gains much more than a digit
                digits = np.log10((residuals / np.maximum(allowed, 1e-300)).max(initial=1))
                next_check = max(used + block * int(np.clip(1.5 * digits, 1, 10)), min(2 * wanted, room))

        new = _orthonormal(remainder[: room - used], [locked, basis[:used]], rng)
        if full and used >= basis_size(wanted, block) and used + len(new) < room:
            kept = wanted + max(wanted // 2, 3 * BLOCK)
            basis[:kept], projected[:kept, :kept] = mixes[:kept] @ basis[:used], np.diag(values[:kept])
            next_check, used = next_check - used + kept, kept


def _may_hide_copies(values: Floats, allowed: Floats, block: int) -> bool:
    """A block finds no more copies of a repeated eigenvalue than it has vectors."""
    first, last = values[: max(0, len(values) - block)], values[block - 1 : -1]
    margin = 10 * allowed[: len(first)]
    return bool(((first - last <= margin) & (last - values[-1] > margin)).any())


def _grown(array: Floats, shape: tuple[int, int]) -> Floats:
    grown = np.zeros(shape)
    grown[: array.shape[0], : array.shape[1]] = array
    return grown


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
