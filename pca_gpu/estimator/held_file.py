"""The rows that a wide `partial_fit` holds, in the model file. They pass in and out a chunk at a time."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pca_gpu._util.memory import parse_bytes
from pca_gpu.core.arrays import Matrix
from pca_gpu.estimator.model_checks import require
from pca_gpu.fitting.held import HeldFit, room_for
from pca_gpu.sources.held import HeldRows
from pca_gpu.sources.memory.array import canonical, check_matrix

CHUNK_PREFIX = "chunk_"
PARTS = ("values", "indices", "indptr")  # a dense chunk has only the first


def stored_rows(fit: HeldFit) -> dict[str, Any]:
    chunks = fit.rows.chunks
    entries = {
        "held_weights": fit.weights,
        "held_count": np.float64(fit.count),
        "held_sparse": np.array([chunk.is_sparse for chunk in chunks], bool),
    }
    for number, chunk in enumerate(chunks):
        for part, array in zip(PARTS, chunk.arrays, strict=False):
            entries[f"{CHUNK_PREFIX}{number}_{part}"] = array
    return entries


def loaded_rows(read: Callable[[str], np.ndarray]) -> HeldRows:
    """`read` gives an entry of the open file."""
    n_features = int(read("n_features"))
    limit = json.loads(str(read("parameters")))["memory_limit"]

    def chunk(number: int, is_sparse: bool) -> Matrix:
        name = f"{CHUNK_PREFIX}{number}"
        rows: Any = read(f"{name}_values")
        if is_sparse:
            starts = read(f"{name}_indptr")
            rows = csr_array((rows, read(f"{name}_indices"), starts), (len(starts) - 1, n_features))
            rows.check_format()
            rows = canonical(rows)
        check_matrix(rows.shape, rows.dtype)
        require(rows.shape[1] == n_features, name, "have n_features columns")
        return rows

    held = HeldRows(n_features, room_for(limit and parse_bytes(limit)))
    return held.extended(chunk(*each) for each in enumerate(read("held_sparse")))
