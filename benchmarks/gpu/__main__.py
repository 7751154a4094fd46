"""Race the peers on a GPU and time both sides of each crossover."""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu.measure import measure


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=600, help="start no job after this long")
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--resume", action="store_true", help="go on from the results that the folder has")
    parser.add_argument("--without-raft", action="store_true", help="leave out cuML's C++, even if it has been built")
    parser.add_argument("--main", action="store_true", help="run only the races that have a speed target")
    parser.add_argument("--tiny", action="store_true", help="shrink every job, to check the benchmarks themselves")
    return measure(parser.parse_args())


sys.exit(main())
