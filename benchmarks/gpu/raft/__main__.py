"""Check cuML's C++ on a known answer, in a process of its own, before it is let into the races."""

import numpy as np

from benchmarks.gpu.raft import PCA

X = np.random.default_rng(0).standard_normal((2_000, 24)) * np.geomspace(8, 1, 24) + 3
exact = np.linalg.eigvalsh(np.cov(X.T))[::-1][:4]
for order in "CF":
    pca = PCA(4)
    scores = pca.fit_transform(np.array(X, np.float32, order=order))
    np.testing.assert_allclose(pca.explained_variance_.get(), exact, rtol=1e-3)
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), exact, rtol=1e-3)
print("cuML's C++ gives the known answers")
