"""Every example runs, as a user would run it, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("polars")
ROOT = Path(__file__).parents[1]
OPTIONAL = {"anndata", "cupy", "dask", "distributed", "h5py", "pandas", "pyarrow", "skimage", "torch", "zarr"}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_example(script, tmp_path):
    for library in OPTIONAL.intersection(
        re.findall(r"^(?:from|import) (\w+)", script.read_text("utf-8"), re.MULTILINE)
    ):
        pytest.importorskip(library)
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONPATH": search_path, "PYTHONUTF8": "1"}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    assert run.stdout and "Warning" not in run.stderr, run.stderr
    for name in re.findall(r"^Wrote (\S+)$", run.stdout, re.MULTILINE):
        assert (tmp_path / name).stat().st_size
