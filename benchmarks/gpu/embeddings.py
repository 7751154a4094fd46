"""Fit and transform GPT-2's token table on the GPU, and check both against a float64 SVD. It is downloaded once.

python -m benchmarks.gpu.embeddings
STAND_IN_CARD="whole H100" python -m tests.cuda.stand_in benchmarks.gpu.embeddings    with no GPU, and with counts
"""

import sys

import numpy as np

from benchmarks.data import gpt2_embeddings
from pca_gpu import PCA
from pca_gpu.backends import open_backend

TOLERANCE = 1e-5


def main():
    X = gpt2_embeddings()
    centred = X - X.mean(axis=0, dtype=np.float64)
    _, singular_values, axes = np.linalg.svd(np.linalg.qr(centred, mode="r"))
    exact = singular_values**2 / (len(X) - 1)
    print(f"{X.shape[0]:,} x {X.shape[1]} on {open_backend('cuda').description}")
    stand_in = sys.modules.get("tests.cuda.stand_in.machine")
    ledger = stand_in.Machine.counts if stand_in else None
    failed = False
    for n_components in (64, 256, None):
        if ledger is not None:
            ledger.clear()
        pca = PCA(n_components, device="cuda")
        scores = pca.fit_transform(X)
        error = np.abs(pca.explained_variance_ / exact[: pca.n_components_] - 1).max()
        score_error = np.abs(scores - centred @ pca.components_.T).max() / np.sqrt(exact[0])
        kept = axes[: pca.n_components_]
        outside = np.linalg.norm(pca.components_ - pca.components_ @ kept.T @ kept, 2)  # the sine of the largest angle
        print(f"k={pca.n_components_}: {pca.plan_}")
        print(f"  true error {error:.0e}, subspace off by {outside:.0e}, scores off by {score_error:.0e}")
        if ledger is not None:
            print(
                f"  {len(ledger.kernels)} kernels compiled so far ({len(ledger.reductions)} reductions), "
                f"{ledger.calls} calls, {ledger.waits} waits, "
                f"{ledger['bytes up'] / X.nbytes:.2f} uploads of the data, {ledger.fill:.0%} of the card filled"
            )
        failed |= not (error <= TOLERANCE and score_error <= TOLERANCE and pca.plan_.precision.digits)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
