"""`all_reduce`, among three real processes on gloo. This file is also the program that each of them runs."""

import copy
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA as ReferencePCA

from pca_gpu import PCA
from tests.engines.local import ROOT, guide_section

N_RANKS = 3
X = np.random.default_rng(0).normal(size=(500, 10)) * np.arange(1, 11) + 100
WIDE = np.random.default_rng(1).normal(size=(30, 5000))
SHARES = [slice(0), slice(1), slice(1, None)]  # the first rank, which merges, sees no rows


def fed(rows):
    pca = PCA(3)
    return pca.partial_fit(rows) if len(rows) else pca


def outcome(call):
    try:
        return call()
    except ValueError as error:
        return error


def run_rank(rank, folder):
    import torch
    import torch.distributed as distributed

    distributed.init_process_group("gloo", f"file://{folder}/meeting", timedelta(minutes=5), N_RANKS, rank)
    pair = distributed.new_group([1, 2])
    mine = fed(torch.tensor(X[SHARES[rank]]))
    mismatched = fed(X[:50, : 9 if rank == 1 else 10])
    results = {
        "midway": copy.deepcopy(mine).all_reduce(),
        "all": copy.deepcopy(mine.all_reduce()),
        "twice": outcome(mine.all_reduce),
        "fitted anew": mine.fit(X[rank::N_RANKS]).all_reduce(),
        "wide": fed(WIDE[SHARES[rank]]).all_reduce(),
        "no rows": PCA(3).all_reduce(),
        "mismatch": (outcome(mismatched.all_reduce), mismatched),
        "pair": fed(X[rank * 100 :][:100]).all_reduce(pair) if rank else None,
    }
    exec(guide_section("torch.distributed").split("```")[1].removeprefix("python"), {})
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(results))
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank ended with."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PCA_GPU_WARM": "0", "GLOO_SOCKET_IFNAME": loopback}
    commands = [[sys.executable, __file__, str(rank), folder] for rank in range(N_RANKS)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0] * N_RANKS
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(N_RANKS)]


@pytest.mark.parametrize(("case", "rows"), [("midway", X), ("all", X), ("fitted anew", X), ("wide", WIDE)])
def test_every_rank_gets_the_same_exact_model(ranks, case, rows):
    expected = ReferencePCA(3, svd_solver="full").fit(rows)
    for results in ranks:
        assert results[case].n_samples_ == len(rows)
        assert_allclose(results[case].transform(rows), expected.transform(rows), atol=1e-8)
        assert_array_equal(results[case].components_, ranks[0][case].components_)


def test_a_group_of_some_ranks(ranks):
    for results in ranks[1:]:
        assert_allclose(results["pair"].mean_, X[100:300].mean(axis=0))


def test_no_rows_at_all(ranks):
    assert not any(hasattr(results["no rows"], "components_") for results in ranks)


def test_an_error_reaches_every_rank_and_changes_no_model(ranks):
    for results in ranks:
        error, model = results["mismatch"]
        assert "9 features" in str(error)
        assert model.n_samples_ == 50
        assert "count several times" in str(results["twice"])


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
