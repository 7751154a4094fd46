"""``python -m tests.cuda.stand_in MODULE [ARGUMENTS]`` is ``python -m MODULE [ARGUMENTS]`` on the stand-in.

STAND_IN_CARD chooses what it plays. With one multiprocessor, small inputs take the routes that large ones would.
"""

import os
import runpy
import sys

from tests.cuda.stand_in import installed

CARDS = {
    "consumer": {},
    "H100": {"float64_slowdown": 2},
    "whole H100": {"float64_slowdown": 2, "n_processors": 132, "memory": 80 << 30},
}

del sys.argv[0]
with installed(**CARDS[os.environ.get("STAND_IN_CARD", "consumer")]):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
