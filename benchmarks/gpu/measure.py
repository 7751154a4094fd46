"""Running the jobs on a GPU, the most important first."""

import json
import traceback
from dataclasses import asdict
from time import perf_counter

from benchmarks.gpu import crossovers, features, races
from benchmarks.gpu.bench import Bench, Result, SkippedError, profiles, table


def measure(options):
    """Write the results to ``options.out``, and return the exit status."""
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = perf_counter() + options.seconds
    bench = Bench(options.tiny, options.without_raft)
    figures_file = options.out / "benchmarks.json"
    earlier = json.loads(figures_file.read_text())["results"] if options.resume and figures_file.exists() else {}
    results = {name: Result(**fields) for name, fields in earlier.items()}
    problems = []
    failed = False
    report = f"No job that is left has {options.only!r} in its name."

    others = () if options.main else (*crossovers.JOBS, *races.OTHERS, *features.JOBS)
    for job, *arguments in (*races.MAIN, *others):
        name = " ".join(map(str, (job.__name__, *arguments)))
        if options.only not in name or name in results:
            continue
        if perf_counter() > deadline:
            problems.append(f"Out of time: {name}")
        else:
            try:
                bench.free_memory()
                results[name] = job(bench, *arguments)
                if not results[name].accurate:
                    failed = True
                    problems.append(f"INACCURATE: {results[name].job}")
            except SkippedError as reason:
                problems.append(f"Skipped {name}: {reason}")
            except Exception:
                failed = True
                problems.append(f"FAILED: {name}\n```\n{traceback.format_exc()}```")
        # Written after every job, so that a crash or a kill loses only that job.
        report = "\n\n".join([bench.describe(), table(results.values()), *problems, *profiles(results.values())])
        (options.out / "benchmarks.md").write_text(f"{report}\n")
        figures = {"limits": asdict(bench.limits), "results": {name: asdict(each) for name, each in results.items()}}
        figures_file.write_text(json.dumps(figures, indent=1))
    print(report)
    return int(failed or not results)
