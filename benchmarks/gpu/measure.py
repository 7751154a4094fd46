"""Running the jobs on a GPU, the most important first."""

import json
import traceback
from dataclasses import asdict
from time import perf_counter

from benchmarks.gpu import crossovers, features, races
from benchmarks.gpu.bench import Bench, SkippedError, table


def measure(options):
    """Write the results to ``options.out``, and return the exit status."""
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = perf_counter() + options.seconds
    bench = Bench(options.tiny)
    results = []
    problems = []
    failed = False

    for job, *arguments in (*races.MAIN, *crossovers.JOBS, *races.OTHERS, *features.JOBS):
        name = " ".join(map(str, (job.__name__, *arguments)))
        if options.only not in name:
            continue
        if perf_counter() > deadline:
            problems.append(f"Out of time: {name}")
        else:
            try:
                bench.free_memory()
                results.append(job(bench, *arguments))
                if not results[-1].accurate:
                    failed = True
                    problems.append(f"INACCURATE: {results[-1].job}")
            except SkippedError as reason:
                problems.append(f"Skipped {name}: {reason}")
            except Exception:
                failed = True
                problems.append(f"FAILED: {name}\n```\n{traceback.format_exc()}```")
        # Written after every job, so that a crash or a kill loses only that job.
        report = "\n\n".join([bench.describe(), table(results), *problems])
        (options.out / "benchmarks.md").write_text(f"{report}\n")
        figures = {"limits": asdict(bench.limits), "results": [asdict(result) for result in results]}
        (options.out / "benchmarks.json").write_text(json.dumps(figures, indent=1))
    print(report if results or problems else f"No job's name contains {options.only!r}.")
    return int(failed or not results)
