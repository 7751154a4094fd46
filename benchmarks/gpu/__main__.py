"""Race the peers on a GPU and time both sides of each crossover; or, with --model, price the races with no GPU."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.gpu import model


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=600, help="start no job after this long")
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--tiny", action="store_true", help="shrink every job, to check the benchmarks themselves")
    parser.add_argument("--model", action="store_true", help="price the jobs for an H100, an RTX 4090 and a T4")
    parser.add_argument("--json", action="store_true", help="with --model: print a list of card, job, ratio and target")
    options = parser.parse_args()
    if options.model:
        priced = [row for row in model.rows() if options.only in row.job]
        print(json.dumps(model.as_json(priced), indent=1) if options.json else model.table(priced))
        return 0
    from benchmarks.gpu.measure import measure  # only this needs CuPy

    return measure(options)


sys.exit(main())
