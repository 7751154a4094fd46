"""Measure the card's limits, race the peers, and time both sides of each crossover."""

import argparse
import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from time import perf_counter

from benchmarks.gpu import crossovers, features, races
from benchmarks.gpu.bench import Bench, table


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=600, help="start no job after this long")
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--tiny", action="store_true", help="shrink every job, to check the benchmarks themselves")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    deadline, bench = perf_counter() + options.seconds, Bench(options.tiny)
    results, problems, failed = [], [], False

    for job, *arguments in (*races.MAIN, *features.JOBS, *crossovers.JOBS, *races.OTHERS):
        name = " ".join(map(str, (job.__name__, *arguments)))
        if options.only not in name:
            continue
        if perf_counter() > deadline:
            problems.append(f"Out of time: {name}")
        else:
            try:
                results.append(job(bench, *arguments))
                if not results[-1].accurate:
                    failed = True
                    problems.append(f"INACCURATE: {results[-1].job}")
            except Exception:
                failed = True
                problems.append(f"FAILED: {name}\n```\n{traceback.format_exc()}```")
        # Written after every job, so that a crash or a kill loses only that job.
        report = "\n\n".join([bench.describe(), table(results), *problems])
        (options.out / "benchmarks.md").write_text(f"{report}\n")
        figures = {"limits": bench.limits, "results": [asdict(result) for result in results]}
        (options.out / "benchmarks.json").write_text(json.dumps(figures, indent=1))
    print(report if results or problems else f"No job's name contains {options.only!r}.")
    return int(failed or not results)


sys.exit(main())
