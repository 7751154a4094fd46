"""The estimators to beat."""

from importlib.util import find_spec

from sklearn.decomposition import PCA

LIBRARIES = {"scikit-learn": PCA}
if find_spec("sklearnex"):
    from sklearnex.decomposition import PCA as IntelPCA

    LIBRARIES["intelex"] = IntelPCA


def estimators(k, n_features):
    """Each library with its defaults, and with its covariance solver where the matrix is affordable."""
    peers = {name: library(k) for name, library in LIBRARIES.items()}
    if 1_000 < n_features <= 5_000:  # up to 1,000, the default for tall data is that solver
        peers |= {f"{name}, covariance_eigh": kind(k, svd_solver="covariance_eigh") for name, kind in LIBRARIES.items()}
    return peers


def fits(X, k):
    return {name: lambda peer=peer: peer.fit(X) for name, peer in estimators(k, X.shape[1]).items()}
