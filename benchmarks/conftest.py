"""Races between pca_gpu and its peers, on pytest-benchmark, with a table of ratios at the end."""

import json
import re
import secrets
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter, sleep

import numpy as np
import pytest

OURS = "pca_gpu"
SECONDS_EACH = 1
MEANS = {
    "fits of arrays in the sweep": r"^sweep: fit \d",
    "fits of drawn shapes": r"^drawn: fit",
    "drawn jobs through the other interfaces": r"^drawn: (?!fit)",
    "fits through every interface": r"(\b|_)fit\b|^AnnData",
}


@dataclass
class Result:
    job: str
    target: float | None
    seconds: dict[str, float]
    errors: dict[str, float | None]
    peer: str  # the one to beat

    @property
    def ratio(self):
        return self.seconds[self.peer] / self.seconds[OURS]


RESULTS: list[Result] = []
LINES: list[str] = []


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="write the races to this JSON file")
    parser.addoption("--seed", type=int, default=secrets.randbelow(10**6), help="for the drawn cases; new by default")


@pytest.fixture
def rng(request):
    """A generator for one drawn case, which the run's seed and the case's name fix."""
    return np.random.default_rng([request.config.getoption("--seed"), zlib.crc32(request.node.name.encode())])


@pytest.fixture
def race(benchmark):
    """``race(job, ours, peers, error, tolerance, target)`` times callables side by side, warm, by their best round.

    `peers` maps names to callables. `error` gives the error of what a callable returned; ours must be within
    `tolerance`. With `equally_accurate`, peers that miss the tolerance are shown but not raced against.
    """

    def run(job, ours, peers, error=None, tolerance=None, target=None, equally_accurate=False):
        seconds, errors = {}, {}

        def counts(peer):
            return not equally_accurate or errors[peer] <= tolerance

        for name, call in {OURS: ours, **peers}.items():
            sleep(0.2)  # the last entrant's BLAS threads spin for a while
            started = perf_counter()
            result = call()
            first = perf_counter() - started
            errors[name] = None if error is None else float(error(result))
            del result
            rounds = min(200, max(1, int(SECONDS_EACH / first)))
            if name == OURS:
                assert error is None or errors[name] <= tolerance
                benchmark.pedantic(call, rounds=max(3, rounds))
                seconds[name] = benchmark.stats.stats.min
            else:
                # One call is enough for a peer that is slow, or far behind another that counts.
                ahead = [seconds[other] for other in seconds if other != OURS and counts(other)]
                settled = (
                    first > 3 * SECONDS_EACH or first > max(0.3, 2 * min(ahead, default=first)) or not counts(name)
                )
                seconds[name] = min([first, *(_timed(call) for _ in range(0 if settled else rounds + (first < 1)))])
        rivals = [name for name in peers if counts(name)] or list(peers)
        RESULTS.append(Result(job, target, seconds, errors, min(rivals, key=seconds.get)))
        benchmark.extra_info.update(asdict(RESULTS[-1]))

    return run


@pytest.fixture
def record():
    """``record(job, target, seconds, errors, peer)`` adds a race that was timed elsewhere."""
    return lambda *fields: RESULTS.append(Result(*fields))


@pytest.fixture
def report():
    """``report(line)`` adds a line to the end of the output, for figures that are not races."""
    return LINES.append


def _timed(call):
    started = perf_counter()
    call()
    return perf_counter() - started


def _entry(result, name):
    seconds, error = result.seconds[name], result.errors[name]
    time = f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
    return f"{time} | {'' if error is None else format(error, '.0e')}"


def pytest_terminal_summary(terminalreporter, config):
    write = terminalreporter.write_line
    if RESULTS:
        terminalreporter.section("pca_gpu against the fastest peer")
        write("| job | pca_gpu | error | peer | time | error | ratio | target |\n|" + " --- |" * 8)
    for result in RESULTS:
        target = "" if result.target is None else f"{result.target:g}x" + " missed" * (result.ratio < result.target)
        entries = f"{_entry(result, OURS)} | {result.peer} | {_entry(result, result.peer)}"
        write(f"| {result.job} | {entries} | {result.ratio:.2f}x | {target} |")
    for name, pattern in MEANS.items():
        if ratios := [result.ratio for result in RESULTS if re.search(pattern, result.job)]:
            write(f"Geometric mean of {len(ratios)} {name}: {geometric_mean(ratios):.2f}x")
    if any(result.job.startswith("drawn") for result in RESULTS):
        write(f"To draw the same cases again, pass --seed {config.getoption('--seed')}")
    for line in LINES:
        write(line)
    if RESULTS and (path := config.getoption("--results", None)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([asdict(result) | {"ratio": result.ratio} for result in RESULTS], indent=1))
