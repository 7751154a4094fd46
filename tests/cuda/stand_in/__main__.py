"""``python -m tests.cuda.stand_in MODULE [ARGUMENTS]`` is ``python -m MODULE [ARGUMENTS]`` on the stand-in.

It plays a consumer card, or an H100 if STAND_IN_CARD says so.
"""

import os
import runpy
import sys

from tests.cuda.stand_in import installed

del sys.argv[0]
with installed(float64_slowdown=2 if os.environ.get("STAND_IN_CARD") == "H100" else 32):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
