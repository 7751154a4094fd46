"""Many small positive definite systems of one size, in array operations for either device.

A *packed* matrix is its upper triangle, row by row. The last axis of each array here runs over the systems.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pca_gpu.core.arrays import Array, namespace

LARGEST_SWEPT = 32  # larger systems are quicker one at a time, in LAPACK or cuSOLVER
CACHED_CELLS = 1 << 16  # of the systems that a CPU sweeps at once


@dataclass(frozen=True)
class Packing:
    """Where the entries of a packed matrix stand."""

    rows: Array
    columns: Array
    places: Array  # the entry for each cell of the square matrix
    diagonal: Array


@lru_cache(maxsize=16)
def packing(size: int) -> Packing:
    rows, columns = np.triu_indices(size)
    places = np.empty((size, size), np.intp)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return Packing(rows, columns, places, places.diagonal().copy())


@dataclass(frozen=True)
class Solved:
    """The solutions of many systems, with what else solving them finds."""

    solutions: Array
    inverses: Array  # packed
    log_determinants: Array


def solved(matrices: Array, rights: Array) -> Solved:
    """Solve the systems that have these packed float64 `matrices` and right sides."""
    xp = namespace(matrices)
    size, n_systems = rights.shape
    layout = packing(size)
    if size > LARGEST_SWEPT:
        square = matrices[layout.places].transpose(2, 0, 1)
        inverses = xp.linalg.inv(square)
        solutions = (inverses @ rights.T[:, :, None])[:, :, 0].T
        return Solved(solutions, inverses[:, layout.rows, layout.columns].T, xp.linalg.slogdet(square)[1])

    found = Solved(xp.empty(rights.shape), xp.empty(matrices.shape), xp.empty(n_systems))
    step = CACHED_CELLS // max(1, size) ** 2 if xp is np else max(1, n_systems)
    for first in range(0, n_systems, step):
        some = slice(first, first + step)
        inverses = matrices[:, some][layout.places]
        found.log_determinants[some] = _invert(inverses)
        found.inverses[:, some] = inverses[layout.rows, layout.columns]
        found.solutions[:, some] = (inverses * rights[:, some]).sum(axis=1)
    return found


def _invert(square: Array) -> Array:
    """Gauss-Jordan elimination in place, which needs no pivoting here. Return the log-determinants."""
    xp = namespace(square)
    log_determinants = xp.zeros(square.shape[2])
    for pivot in range(len(square)):
        column = square[:, pivot].copy()
        square[:, pivot] = 0.0
        square[pivot, pivot] = 1.0
        row = square[pivot] / column[pivot]
        square -= column[:, None] * row
        square[pivot] = row
        log_determinants += xp.log(abs(column[pivot]))
    return log_determinants
