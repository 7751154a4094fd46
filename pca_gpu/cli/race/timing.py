"""Timing one entrant, and judging its eigenvalues against a reference that shares no code with any."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter

import numpy as np
from scipy.linalg import svdvals

from pca_gpu.cli.race.entrants import OURS, Entrant
from pca_gpu.core.arrays import Floats

ENOUGH_SECONDS = 10  # of timed fits, after which an entrant is not run again
LEAST_SHARE = 1e-12  # of the largest eigenvalue. One under it may be rounding, and then has no relative error.


@dataclass(frozen=True)
class Result:
    entrant: Entrant
    seconds: float  # the median
    n_runs: int
    error: float  # relative, of the worst eigenvalue
    plan: str | None  # only ours has one


@dataclass(frozen=True)
class Failure:
    entrant: Entrant
    reason: str


class Race:
    def __init__(self, values: np.ndarray, n_components: int, repeats: int) -> None:
        self.values = values
        self.n_components = n_components
        self.repeats = repeats
        eigenvalues = _eigenvalues(values)[:n_components]
        self.reference = eigenvalues[eigenvalues > LEAST_SHARE * eigenvalues[0]]
        if not len(self.reference):
            raise ValueError("Every column is constant, so there are no components to compare.")

    def run(self, entrant: Entrant) -> Result | Failure:
        try:
            return self._timed(entrant)
        except Exception as error:  # another library may raise anything, and the rest can still be compared
            return Failure(entrant, f"{type(error).__name__}: {error}")

    def _timed(self, entrant: Entrant) -> Result:
        times: list[float] = []
        with entrant.placed(self.values) as X:
            entrant.fit(X, self.n_components)  # the warm-up, which imports, compiles and fills memory pools
            while len(times) < self.repeats and sum(times) < ENOUGH_SECONDS:
                entrant.synchronize()
                started = perf_counter()
                model = entrant.fit(X, self.n_components)
                entrant.synchronize()
                times.append(perf_counter() - started)
            found = np.asarray(model.explained_variance_, np.float64)[: len(self.reference)]
        error = float(np.abs(found / self.reference - 1).max())
        return Result(entrant, median(times), len(times), error, str(model.plan_) if entrant.library == OURS else None)


def _eigenvalues(values: np.ndarray) -> Floats:
    """Those of the covariance matrix, from LAPACK's float64 SVD of the centred rows, which does not square them."""
    # LAPACK works in place on columns, and is quickest when they are the longer side.
    is_tall = len(values) >= values.shape[1]
    centred = values.astype(np.float64, order="F" if is_tall else "C")
    for _ in range(2):  # the second round takes off what rounding the mean left
        centred -= centred.mean(axis=0)
    return svdvals(centred if is_tall else centred.T, overwrite_a=True) ** 2 / (len(values) - 1)
