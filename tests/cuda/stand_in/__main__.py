"""``python -m tests.cuda.stand_in MODULE [ARGUMENTS]`` is ``python -m MODULE [ARGUMENTS]`` on the stand-in."""

import runpy
import sys

from tests.cuda.stand_in import installed

del sys.argv[0]
with installed():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
