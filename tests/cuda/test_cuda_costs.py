"""The cost model against the stand-in's ledger, and the calibration of its rates."""

import json
from dataclasses import asdict, replace
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from benchmarks import data
from benchmarks.gpu import model
from pca_gpu import PCA, plan
from pca_gpu.backends import open_backend
from pca_gpu.backends.costs import BLOCK, Workload
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.core.maps import Centring
from pca_gpu.core.precision import Precision
from pca_gpu.fitting.costs import work_of
from pca_gpu.fitting.planner import request_for
from pca_gpu.passes.devices import workload_of
from pca_gpu.solvers import lanczos
from pca_gpu.solvers.lanczos import Budget
from pca_gpu.sources import as_source
from tests.cuda.stand_in import installed
from tests.cuda.test_cuda_batches import on_gpu

RATE_OF = {"bytes up": "link", "bytes down": "link", "device bytes": "memory", "eigh columns": "eigh_columns"}


@pytest.fixture
def machine(monkeypatch):
    """With the known answer checked already, and no sample of rows to download."""
    monkeypatch.setattr("pca_gpu.fitting.run.probed", lambda plan, *_: plan)
    monkeypatch.setattr("pca_gpu.fitting.run.outlook_for", lambda *_: None)
    with installed(float64_slowdown=2) as machine:
        assert import_module("pca_gpu.backends.cuda.digits").are_usable(open_backend("cuda").card)
        yield machine


def assert_counted(work, ledger):
    """Within a tenth. A count that stands for under a hundredth of the time may be off by that much."""
    rates = open_backend("cuda").costs.rates
    assert work.counts["calls"] == pytest.approx(ledger.calls, rel=0.1)
    assert work.counts["waits"] == pytest.approx(ledger.waits, rel=0.1, abs=1)
    for name in (*RATE_OF, "float32", "float64", "int8", "gather"):
        negligible = work.seconds / 100 * getattr(rates, RATE_OF.get(name, name))
        assert work.counts[name.replace(" ", "_")] == pytest.approx(ledger[name], rel=0.1, abs=negligible), name


FITS = {
    "narrow": ((100_000, 16), 4, {}, "float64"),
    "two digits": ((40_000, 200), 40, {}, "int8x2"),
    "all components": ((20_000, 200), None, {}, "int8x3"),
    "bytes": ((20_000, 200, "u1"), 40, {}, "int8"),
    "float32": ((10_000, 200), 40, {"matmul_precision": "float32"}, "float32"),
    "float64": ((10_000, 300), None, {"matmul_precision": "float64"}, "float64"),
    "wide": ((160, 30_000, "f4", "C", 0, 80), 10, {}, "int8x2"),
    "wide with gaps": ((160, 30_000, "f4", "C", 0, 80), 10, {"missing": "mean"}, "int8x2"),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_on_the_device(machine, name):
    shape, k, params, precision = FITS[name]
    X = data.dense(*shape)
    if "missing" in params:
        X[::50, ::700] = np.nan
    X = open_backend("cuda").put(X)
    machine.counts.clear()
    pca = PCA(k, **params).fit(X)
    assert pca.plan_.precision == precision
    job = request_for(as_source(X), pca._options(), weighted=False).job
    assert_counted(work_of(pca.plan_, job, open_backend("cuda").costs), machine.counts)


@pytest.mark.parametrize(("shape", "scores"), [((100_000, 64), False), ((20_000, 200), True), ((100_000, 128), True)])
def test_a_fit_from_the_host(machine, shape, scores):
    X, pca = data.dense(*shape), PCA(32, device="cuda", memory_limit="64MB")
    machine.counts.clear()
    (pca.fit_transform if scores else pca.fit)(X)
    job = request_for(as_source(X), pca._options(), weighted=False, scores=scores).job
    assert pca.plan_.keeps_rows == (shape == (20_000, 200))
    assert_counted(work_of(pca.plan_, job, open_backend("cuda", 64 * 10**6).costs), machine.counts)


@pytest.mark.parametrize("precision", [Precision.FLOAT32, Precision.FLOAT64])
@pytest.mark.parametrize("density", [None, 0.01])
def test_a_krylov_product(machine, density, precision):
    gpu = open_backend("cuda")
    source = as_source(data.counts(4_000, 1_000, density) if density else data.dense(4_000, 1_000))
    blocks = gpu.keep(source.blocks(4_000), 4_000, source.dtype, dense=not density)
    centring, vectors = Centring(*gpu.put(np.ones((3, 1_000)))), gpu.put(np.ones((1_000, BLOCK), precision.real))
    for _ in range(2):  # the first one transposes sparse rows
        machine.counts.clear()
        with gpu.active():
            gpu.normal_product(blocks, centring, gpu.xp.ascontiguousarray(vectors.copy()))
    work = gpu.costs.normal_product(replace(workload_of(source), place="device"), precision, BLOCK)
    assert_counted(work, machine.counts)


def test_lanczos_steps(machine):
    gpu, size, n_steps = open_backend("cuda"), 1_000, 12
    matrix = gpu.put(np.diag(np.linspace(1, 2, size)))
    budget = Budget(np.inf)
    budget.start = lambda: vars(budget).update(_next_check=np.inf)

    def apply(rows):
        if budget.spent == 2:
            machine.counts.clear()
        if budget.spent == n_steps:
            raise NotConvergedError
        return rows @ matrix

    goal = lanczos.Goal(lambda _: 50, lambda _: 0)
    with gpu.active(), pytest.raises(NotConvergedError):
        lanczos.leading_eigenpairs(lanczos.Operator(apply, matrix[:0], gpu), goal, np.random.default_rng(0), budget)
    step = gpu.costs.matrix_product(size, BLOCK) + gpu.costs.lanczos_step(size, BLOCK * (3 + n_steps) / 2, BLOCK)
    assert_counted((n_steps - 2) * step, machine.counts)


def test_gathered_batches(machine):
    X = np.random.default_rng(0).integers(-99, 99, (130 * 200, 200)).astype("f4")
    first, *batches = map(on_gpu, np.split(X, 130))
    pca = PCA(5).partial_fit(first)
    machine.counts.clear()
    for batch in batches:
        pca.partial_fit(batch)
    assert pca._state.plan.precision == "int8x3"
    batch = Workload(200, 200, X.dtype, 2, place="device")
    assert_counted(model.gathered_batches(open_backend("cuda").costs, batch, 129, Precision.INT8X3), machine.counts)


def test_every_job_is_priced_for_every_card():
    priced = model.as_json(model.rows())
    assert {row["card"] for row in priced} == {"H100", "RTX 4090", "T4"}
    assert all(0 < row["ratio"] < np.inf for row in priced)
    assert len({(row["card"], row["job"]) for row in priced}) == len(priced)


@settings(max_examples=40)
@given(
    card=st.sampled_from(["H100", "RTX 4090", "T4"]),
    n=st.sampled_from([10**3, 10**5, 10**6]),
    d=st.sampled_from([8, 300, 2_000, 30_000]),
    density=st.sampled_from([None, 1e-4, 1e-2]),
)
def test_auto_takes_the_device_whose_plan_is_quicker(card, n, d, density):
    X = as_source(np.broadcast_to(np.float32(1), (n, d)) if density is None else sparse.eye_array(n, d, format="csr"))
    X.density = density
    X.sample_seconds = np.inf
    known = model.KNOWN_CARDS[card]
    with installed(memory=known.memory_bytes), pytest.MonkeyPatch.context() as patch:
        patch.setattr("pca_gpu.backends.cuda.calibration.cached", lambda _: known.rates)
        patch.setattr("pca_gpu.passes.devices.GPU_WORTH_SECONDS", 0)
        seconds = {device: plan(X, 5, device=device).seconds for device in ("auto", "cpu", "cuda")}
    assert seconds["auto"] == min(seconds["cpu"], seconds["cuda"])


@pytest.fixture
def calibrating(monkeypatch):
    with installed() as machine:
        monkeypatch.setattr(import_module("pca_gpu.backends.cuda.backend"), "CALIBRATE_FROM_BYTES", 10_000)
        calibration = import_module("pca_gpu.backends.cuda.calibration")
        card = open_backend("cuda").card
        yield SimpleNamespace(module=calibration, card=card, file=calibration.cache_file(card), counts=machine.counts)


def test_the_first_large_job_measures_the_card_once(calibrating):
    PCA(2, device="cuda").fit(data.dense(100, 8))
    PCA(2, device="cuda").fit(iter([data.dense(100, 8)]))
    assert not calibrating.file.exists()
    PCA(2, device="cuda").fit(data.dense(1_000, 8))
    measured = json.loads(calibrating.file.read_text())
    assert min(measured.values()) > 0

    calibrating.module._measured.clear()  # as in a new process
    calibrating.counts.clear()
    PCA(2, device="cuda").fit(data.dense(1_000, 8))
    assert not calibrating.counts["gather"]
    assert asdict(calibrating.module.cached(calibrating.card)) == measured


def test_a_measurement_counts_only_if_it_is_far_from_what_was_assumed(calibrating):
    assumed = calibrating.card.assumed_rates
    calibrating.file.parent.mkdir()
    calibrating.file.write_text(
        json.dumps(asdict(replace(assumed, memory=1.4 * assumed.memory, int8=assumed.int8 / 999)))
    )
    assert open_backend("cuda").costs.rates == replace(assumed, int8=assumed.int8 / 999)
    assert plan(data.dense(2_000, 200), 5, svd_solver="covariance_eigh", device="cuda").precision == "float32"


@pytest.mark.parametrize("contents", ["", "[1]", '{"memory": 1}', "null", None])
def test_a_damaged_or_unwritable_cache_does_no_harm(calibrating, contents):
    if contents is None:
        calibrating.file.parent.write_text("a file in the folder's place")
    else:
        calibrating.file.parent.mkdir()
        calibrating.file.write_text(contents)
    assert PCA(2, device="cuda").fit(data.dense(1_000, 8)).n_samples_ == 1_000
    assert calibrating.module.cached(calibrating.card).memory > 0


def test_each_driver_has_its_own_cache(calibrating, monkeypatch):
    monkeypatch.setattr("cupy.cuda.runtime.driverGetVersion", lambda: 99_000)
    assert calibrating.module.cache_file(calibrating.card) != calibrating.file
