"""Fits on machines that are limited, or whose kernel cache or compiler is not as usual."""

import math
import os
import subprocess
import sys

import pytest

from pca_gpu._util import cgroups, memory, threads

GIB = 1 << 30
STEP = "slurm/uid_7/job_42/step_0"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out /proc/self and the control groups' files in a folder."""

    def lay_out(own_groups, mounts, files):
        lines = [f"30 20 0:9 {root} {tmp_path / place} rw shared:4 - {kind}" for root, place, kind in mounts]
        files = {"cgroup": own_groups, "mountinfo": "\n".join(["1 1 8:1 / / rw - ext4 /dev/a rw", *lines]), **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    return lay_out


@pytest.mark.parametrize("tightest", ["", "slurm", "slurm/uid_7/job_42", STEP])
def test_the_least_limit_of_nested_version_2_groups(machine, tightest):
    files = {
        f"v2/{STEP}/memory.max": "max",
        f"v2/{STEP}/cpu.max": "max 100000",
        "v2/slurm/uid_7/memory.max": 8 * GIB,
        "v2/slurm/uid_7/cpu.max": "800000 100000",
        "v2/slurm/uid_8/memory.max": 1,
        f"v2/{tightest}/memory.max": GIB,
        f"v2/{tightest}/cpu.max": "75000 50000",
    }
    machine(f"0::/{STEP}", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert (cgroups.memory_limit(), cgroups.cpu_limit()) == (GIB, 1.5)


@pytest.mark.parametrize("tightest", ["slurm", "slurm/uid_7/job_42", STEP])
def test_the_least_limit_of_nested_version_1_groups(machine, tightest):
    mounts = [
        ("/", "memory", "cgroup cgroup rw,memory"),
        ("/", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2 cgroup2 rw"),
    ]
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100_000,
        f"memory/{tightest}/memory.limit_in_bytes": GIB,
        f"cpu/other/{tightest}/cpu.cfs_quota_us": 300_000,
        f"cpu/other/{tightest}/cpu.cfs_period_us": 100_000,
    }
    machine(f"5:cpuset:/\n4:memory:/{STEP}\n3:cpu,cpuacct:/other/{STEP}\n0::/", mounts, files)
    assert (cgroups.memory_limit(), cgroups.cpu_limit()) == (GIB, 3)


@pytest.mark.parametrize(("own", "limit"), [("/docker/a1/job", GIB), ("/docker/a1", 2 * GIB), ("/", 2 * GIB)])
def test_a_container_that_mounts_only_its_own_branch(machine, own, limit):
    files = {"memory/memory.limit_in_bytes": 2 * GIB, "memory/job/memory.limit_in_bytes": GIB}
    machine(f"4:memory:{own}", [("/docker/a1", "memory", "cgroup cgroup rw,memory")], files)
    assert cgroups.memory_limit() == limit


def test_a_system_without_control_groups_has_no_limit(machine):
    assert cgroups.memory_limit() == cgroups.cpu_limit() == math.inf


def test_the_limits_set_the_default_memory_and_threads(machine, monkeypatch):
    files = {"v2/job/memory.high": GIB, "v2/job/cpu.max": "50000 100000"}
    machine("0::/job/step", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    monkeypatch.setattr(threads, "_cpu_quota", cgroups.cpu_limit)
    assert memory.default_host_limit.__wrapped__() == GIB // 2
    assert threads.thread_count() == 1


def python(code, **settings):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_a_stretch(path):
    data = path.read_bytes()
    quarter = len(data) // 4
    path.write_bytes(data[:quarter] + bytes(quarter) + data[2 * quarter :])


def make_unwritable(path):
    """A folder in a file's place cannot be read or replaced, even by root."""
    path.unlink()
    path.mkdir()


def double(value):
    return 2 * value


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), halve, zero_a_stretch, make_unwritable])
def test_a_kernel_runs_whatever_became_of_its_cache(tmp_path, monkeypatch, files, damage):
    from pca_gpu.kernels.launch import jit

    def was_cached():
        kernel = jit(double)
        assert kernel(21) == 42
        return bool(kernel.stats.cache_hits)

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert [was_cached(), was_cached()] == [False, True]
    (path,) = tmp_path.rglob(files)
    damage(path)
    assert [was_cached(), was_cached()] == [False, damage is not make_unwritable]


def test_a_kernel_runs_with_no_folder_for_its_cache(monkeypatch):
    from pca_gpu.kernels.launch import jit

    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "makedirs", refuse)
    assert jit(double)(21) == 42


def test_kernels_compiled_for_any_processor_are_right(tmp_path):
    code = """
import numpy as np
from pca_gpu.kernels.gram import add_gram, new_gram
for dtype in ("f2", "u1"):
    values = np.random.default_rng(0).integers(0, 9, (500, 40))
    gram = new_gram(40)
    add_gram(values.astype(dtype), np.zeros(40), None, "float32", gram)
    print((np.tril(gram[:40, :40]) == np.tril(values.T @ values)).all())
"""
    assert python(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)).split() == ["True", "True"]
