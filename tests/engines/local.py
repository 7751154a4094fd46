"""Spark and Ray on this machine alone: on the loopback address, and asking nothing of any other host."""

import os
import re
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def guide_section(heading):
    """A section of the clusters guide, without the mark that keeps test_docs.py from running its code."""
    guide = (ROOT / "docs/guides/clusters.md").read_text("utf-8")
    section = re.search(rf"^## {heading}\n(.*?)^## ", guide, re.MULTILINE | re.DOTALL)[1]
    return re.sub(r"<!-- not run: tests/engines.*", "", section)


@contextmanager
def kept_local():
    """The environment in which to start either engine. Its workers inherit any other settings of this process."""
    # Ray's sockets go in here, and their paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the metadata services of three clouds where it runs, even with reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it from looking for a public address
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_HOSTNAME": "localhost",
            "PYSPARK_PYTHON": sys.executable,
            "PYTHONPATH": str(ROOT),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield home


@contextmanager
def local_spark(master="local[2]", memory="600m", java_options=""):
    """A session whose JVM ends with it."""
    pyspark = pytest.importorskip("pyspark")
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Spark needs Java 17 or later.")
    with kept_local() as home:
        settings = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.driver.memory": memory,
            "spark.driver.extraJavaOptions": java_options,
            "spark.sql.warehouse.dir": home,
        }
        session = pyspark.sql.SparkSession.builder.master(master).config(map=settings).getOrCreate()
    gateway = pyspark.SparkContext._gateway
    try:
        yield session
    finally:
        session.stop()
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait()
        pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None


@contextmanager
def local_ray(n_gpus=0, store_bytes=200 << 20):
    with kept_local():
        ray = pytest.importorskip("ray")  # only now, since it reads its settings when it is imported
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=n_gpus,
            resources={"TPU": 0},  # about which it would ask a metadata service
            include_dashboard=False,
            object_store_memory=store_bytes,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
