"""How often the planner takes a wrong turn: ``python -m benchmarks.plans``.

For drawn shapes, spectra and inputs, the fit that the planner chooses is timed beside every route that it could have
been made to start with. The regret is the chosen fit's time over the best of those.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter, sleep
from unittest.mock import patch

import numpy as np

from benchmarks import data
from pca_gpu import PCA, warm_up
from pca_gpu.fitting import driver
from pca_gpu.planning import planner
from pca_gpu.planning.outlook import FEWEST_PASSES
from pca_gpu.solvers.krylov import MOST_PASSES, Krylov
from pca_gpu.sources import as_source

SPECTRA = ["noise", "few factors", "many factors", "power law", "low floor"]
INPUTS = ["float32"] * 4 + ["float64"] * 2 + ["float16", "gaps", "sparse", "sparse", "file", "iterator"]
COUNTS = [2, 5, 10, 10, 20, 50, 50, 100, 0.5, 0.9, None]
OPERATIONS = (3e9, 4e10)  # of the smaller Gram matrix: from tens of milliseconds to half a second
MOST_CELLS = 3e7
SLOWER = 1.5  # times the best so far; a route that took so long is not timed again
TARGET = 1.3
MODEL_ERROR = 2  # the most that a route has been quicker than its price


@dataclass(frozen=True)
class Case:
    n_rows: int
    n_features: int
    count: int | float | None
    spectrum: str
    form: str

    def __str__(self):
        return f"{self.n_rows:,} x {self.n_features:,} {self.form}, {self.spectrum}, k={self.count}"


def drawn_case(seed):
    rng = np.random.default_rng(seed)
    while True:
        n_rows, n_features = (int(np.exp(rng.uniform(*np.log(sizes)))) for sizes in ((300, 1e6), (64, 1e5)))
        count = COUNTS[rng.integers(len(COUNTS))]
        shorter = min(n_rows, n_features)
        cells = n_rows * n_features
        fits = OPERATIONS[0] < cells * shorter < OPERATIONS[1] and cells < MOST_CELLS
        if fits and (isinstance(count, int) or shorter < 1_500) and (count or 0) < shorter / 2:
            return Case(n_rows, n_features, count, str(rng.choice(SPECTRA)), str(rng.choice(INPUTS)))


def matrix_of(case):
    rng = np.random.default_rng(0)
    shape = (case.n_rows, case.n_features)
    if case.form == "sparse":
        return data.counts(*shape, density=rng.choice([0.003, 0.02, 0.08]) if case.spectrum == "noise" else 0.02)
    shorter = min(shape)
    edge = 1 + np.sqrt(case.n_features / case.n_rows)  # the largest deviation that unit noise has
    strengths = {
        "noise": np.zeros(1),
        "few factors": edge * np.array([6.0, 4, 3, 2]),
        "many factors": 20 * edge / np.sqrt(np.arange(1, min(shorter, 200) // 2)),
        "power law": 100 * edge / np.arange(1, min(shorter, 300)),
        "low floor": 300 * edge / np.arange(1, 17),
    }[case.spectrum]
    axes = rng.standard_normal((len(strengths), case.n_features)) * strengths[:, None] / np.sqrt(case.n_features)
    X = rng.standard_normal(shape, "f4")
    X += rng.standard_normal((case.n_rows, len(axes)), "f4") @ axes.astype("f4") + 1
    if case.form == "gaps":
        X[rng.random(shape, "f4") < 0.02] = np.nan
    return X.astype(case.form) if case.form.startswith("float") else X


def timed(fit, rounds, to_beat=np.inf):
    times = []
    while len(times) < rounds and min(times, default=0) < SLOWER * to_beat:
        started = perf_counter()
        pca = fit()
        times.append(perf_counter() - started)
    return min(times), pca.plan_


def timed_from(plan, fit, to_beat):
    """The fit that starts with `plan`, with no sample, and whose iteration is never given up."""
    with (
        patch.object(planner.Planner, "first", property(lambda _: plan)),
        patch("pca_gpu.fitting.run.outlook_for", lambda *_: None),
        patch.object(Krylov, "_most_steps", lambda *_: MOST_PASSES),
    ):
        return timed(fit, 2, to_beat)


def could_win(plan, routes, best_seconds):
    """Not if a coarser form of the same route has stood, or if its price is far too high."""
    for (other, block), (_, ran) in routes.items():
        if (other.solver, block) == (plan.solver, plan.block) and ran.precision == other.precision < plan.precision:
            return False
    least_share = FEWEST_PASSES / plan.passes if plan.solver == "krylov" else 1
    return least_share * plan.seconds < MODEL_ERROR * best_seconds


def race(case, folder):
    """The chosen fit's seconds and plan, and the same for each route with the plan that it started from."""
    X = matrix_of(case)
    if case.form == "file":
        np.save(path := Path(folder) / "rows.npy", X)
    opened = {"file": lambda: path, "iterator": lambda: iter(np.array_split(X, 8))}.get(case.form, lambda: X)
    pca = PCA(case.count, missing="mean" if case.form == "gaps" else "raise", device="cpu")

    def fit():
        return pca.fit(opened())

    sleep(0.2)  # BLAS's threads spin for a while after making the data
    chosen = timed(fit, rounds=3)
    with driver.started(as_source(opened()), pca._options(), None) as run:
        run.learn_length()
        plans = run.planner.plans
    routes = {}
    for plan in plans:
        best = min([chosen[0], *(seconds for seconds, _ in routes.values())])
        if could_win(plan, routes, best):
            routes[plan, plan.block] = timed_from(plan, fit, best)
    return chosen, routes


def route(plan):
    return f"{plan.solver} in {plan.precision}, {plan.passes} passes"


def main():
    warm_up()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    arguments = parser.parse_args()
    regrets = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.seed, arguments.seed + arguments.cases):
            case = drawn_case(seed)
            chosen, routes = race(case, folder)
            best = min([chosen, *routes.values()], key=lambda timing: timing[0])
            regrets.append(chosen[0] / best[0])
            line = f"{regrets[-1]:.2f}  seed {seed}: {case}: {1000 * chosen[0]:.0f} ms by {route(chosen[1])}"
            print(line if best is chosen else f"{line}; best by {route(best[1])}", flush=True)
    print(f"regret: geometric mean {geometric_mean(regrets):.2f}, worst {max(regrets):.2f}, ", end="")
    print(f"{np.mean(np.array(regrets) < TARGET):.0%} under {TARGET}")


if __name__ == "__main__":
    main()
