import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import read
from pca_gpu.backends import NoGpuError
from pca_gpu.cli import race
from pca_gpu.cli.race import Entrant
from pca_gpu.core.arrays import on_device, to_host
from tests.reference import planted

cli = pytest.importorskip("pca_gpu.cli")

X = planted(400, 12, offset=3)


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    np.save("x.npy", X)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.main(["bench", "--repeats", "2", *line.split()])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed.out + printed.err

    return run


@pytest.fixture
def cuml(monkeypatch):
    """A cuML whose last eigenvalue is 3% high. It records what it was given."""
    fake = SimpleNamespace(given=[], failure=None)

    class PCA:
        def __init__(self, *, n_components=None, output_type=None):
            assert output_type == "numpy"
            self.n_components = n_components

        def fit(self, X):
            if fake.failure:
                raise fake.failure
            fake.given.append((on_device(X), to_host(X), self.n_components))
            self.explained_variance_ = np.linalg.eigvalsh(np.cov(to_host(X).T))[::-1][: self.n_components]
            self.explained_variance_[-1] *= 1.03
            return self

    for name in ("cuml", "cuml.decomposition"):
        module = ModuleType(name)
        module.__spec__, module.PCA = ModuleSpec(name, None), PCA
        monkeypatch.setitem(sys.modules, name, module)
    return fake


def errors(printed):
    """The last cell of each line of the table, by its library and where its data was."""
    lines = [line.split() for line in printed.splitlines() if re.match(r"\s*(pca_gpu|scikit-learn|cuML) ", line)]
    return {(cells[0], cells[1].partition(":")[0], cells[2]): cells[-1] for cells in lines}


def test_every_library_gets_the_same_rows_and_is_judged(bench, cuml, device):
    printed = bench(f"x.npy -k 3 --device {device}")
    found = errors(printed)
    exact = [("pca_gpu", "cpu", "host"), ("scikit-learn", "cpu", "host")]
    if device == "cuda":
        exact += [("pca_gpu", "cuda", "host"), ("pca_gpu", "cuda", "GPU")]
        assert found.pop(("cuML", "cuda", "host")) == found.pop(("cuML", "cuda", "GPU")) == "3e-02"
        assert [resident for resident, _, _ in cuml.given] == [False] * 3 + [True] * 3
        assert all(k == 3 and np.array_equal(rows, X) for _, rows, k in cuml.given)
        assert "GPU data: covariance on cuda:0" in printed
    assert list(found) == exact and all(float(error) < 1e-9 for error in found.values())
    assert "400 rows x 12 features, float64" in printed and "host data: covariance on cpu" in printed
    assert "Note" not in printed


def test_a_failing_peer_is_reported(bench, cuml, device, monkeypatch):
    cuml.failure = MemoryError("std::bad_alloc")
    monkeypatch.setattr("sklearn.decomposition.PCA.fit", lambda *_: 1 / 0)
    printed = bench(f"--rows 300 --features 20 --device {device}")
    for (library, _, _), error in errors(printed).items():
        assert float(error) < 1e-5 if library == "pca_gpu" else error == "failed"
    assert "scikit-learn on cpu, host data: ZeroDivisionError" in printed
    assert ("MemoryError: std::bad_alloc" in printed) == (device == "cuda")


def test_our_own_failure_sets_the_exit_status(bench, monkeypatch):
    monkeypatch.setattr("pca_gpu.PCA.fit", lambda *_: 1 / 0)
    assert errors(bench("x.npy --device cpu", status=1))["pca_gpu", "cpu", "host"] == "failed"


def test_without_a_gpu_the_cpu_races_alone(bench, monkeypatch):
    def refuse(*_):
        raise NoGpuError("No NVIDIA driver was found.")

    monkeypatch.setattr("pca_gpu.backends.cuda.open_cuda", refuse)
    assert len(errors(printed := bench("x.npy"))) == 2 and "none can be used" in printed
    assert "No NVIDIA driver" in bench("x.npy --device cuda", status=1)


@pytest.mark.parametrize("source", ["x.npy", "--rows 9000 --features 24"])
def test_only_the_rows_that_fit_are_taken(bench, source):
    printed = bench(f"{source} --memory-limit {race.COPIES * X[:100].nbytes} --device cpu")
    assert "100 rows x" in printed and "Only the first 100 rows are used: no more fit" in printed


@pytest.mark.parametrize("most_rows", [None, 398, 397, 50])
def test_the_first_complete_rows_of_a_table(tmp_path, monkeypatch, most_rows):
    monkeypatch.setattr(race, "BLOCK_CELLS", 500)
    rows = X.copy()
    rows[[3, 20], 5] = np.nan
    np.savetxt(tmp_path / "x.csv", rows, "%.17g", ",")
    values, notes = race.first_rows(read(tmp_path / "x.csv"), most_rows, 10**9)
    assert_array_equal(values, np.delete(X, [3, 20], axis=0)[:most_rows])
    assert notes[-1].endswith("left out: 2.") and len(notes) == 1 + (len(values) < 398)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("x.npy -k 13", 1, "-k 13 is too many"),
        ("x.npy --features 3", 2, "generated data"),
        ("x.npy --memory-limit 100", 1, "Raise --memory-limit"),
        ("x.npy --device gpu", 1, "--device must be"),
        ("constant.npy", 1, "constant"),
        ("gaps.npy", 1, "at least 2 complete rows"),
    ],
)
def test_a_mistake_is_named(bench, line, status, message):
    np.save("constant.npy", np.full((7, 3), 0.1))
    np.save("gaps.npy", X * np.nan)
    assert message in bench(line, status)


@pytest.mark.parametrize("shape", [(50, 6), (6, 50)])
def test_the_reference_has_planted_eigenvalues_and_no_null_ones(shape):
    rng, variances = np.random.default_rng(0), np.array([1, 1e-3, 1e-9])
    scores = rng.standard_normal((shape[0], 3))
    scores = np.linalg.qr(scores - scores.mean(axis=0))[0] * np.sqrt(variances * (shape[0] - 1))
    values = scores @ np.linalg.qr(rng.standard_normal((shape[1], 3)))[0].T + 100
    before = values.copy()
    assert_allclose(race.Race(values, 5, 1).reference, variances, rtol=1e-8)
    assert_array_equal(values, before)


@pytest.mark.parametrize(("durations", "n_runs", "seconds"), [([99, 1, 5, 2], 3, 2), ([99, 12], 1, 12)])
def test_the_clock_leaves_out_the_warm_up_and_waits_for_the_gpu(monkeypatch, durations, n_runs, seconds):
    clock, durations = SimpleNamespace(now=0, queued=0), iter(durations)

    def launch(_, X, n_components):
        clock.queued += next(durations)
        return SimpleNamespace(explained_variance_=np.ones(n_components))

    def synchronize(_):
        clock.now += clock.queued
        clock.queued = 0

    monkeypatch.setattr(Entrant, "fit", launch)
    monkeypatch.setattr(Entrant, "synchronize", synchronize)
    monkeypatch.setattr(race, "perf_counter", lambda: clock.now)
    result = race.Race(X, 2, repeats=3).run(Entrant("late"))
    assert (result.n_runs, result.seconds) == (n_runs, seconds)
