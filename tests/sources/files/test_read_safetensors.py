"""Tensors in .safetensors files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA as ReferencePCA

from pca_gpu import PCA, read

ml_dtypes = pytest.importorskip("ml_dtypes")
save_file = pytest.importorskip("safetensors.numpy").save_file
X = np.random.default_rng(0).normal(size=(300, 12)) * np.arange(1, 13)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.int8])
def test_shards_of_any_dtype(device, tmp_path, dtype):
    stored = X.astype(dtype)
    for number, shard in enumerate(np.split(stored, [0, 1, 170])):
        save_file({"rows": shard, "tokens": np.arange(len(shard))}, tmp_path / f"{number}.safetensors")
    scores = PCA(3, device=device, memory_limit="4MB").fit_transform(tmp_path)
    assert_allclose(scores, ReferencePCA(3).fit_transform(stored.astype(float)), atol=1e-3)


def test_a_layer_of_activations_by_name(tmp_path):
    path = tmp_path / "layers.safetensors"
    save_file({"layer.0": X, "layer.1": (2 * X).reshape(10, 30, 12)}, path)
    with pytest.raises(ValueError, match=r"several matrices: 'layer.0', 'layer.1'. Choose one with `dataset`"):
        read(path)
    with pytest.raises(ValueError, match=r"has no dataset 'layer\.2'"):
        read(path, dataset="layer.2")
    pca = PCA(3).fit(read(path, dataset="layer.1", sample_dims=[0, 1]))
    assert_allclose(pca.explained_variance_, ReferencePCA(3).fit(2 * X).explained_variance_)


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "rows.safetensors"
    save_file({"rows": X}, path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"rows\.safetensors cannot be read; it may be truncated"):
        read(path)
    save_file({"bias": X[0]}, path)
    with pytest.raises(ValueError, match="no 2-D array"):
        read(path)
    with pytest.raises(ValueError, match=r"rows\.safetensors: .*2-?D"):
        read(path, dataset="bias")
    save_file({"rows": X.astype(ml_dtypes.float8_e4m3fn)}, path)
    with pytest.raises(ValueError, match="holds F8_E4M3 numbers"):
        read(path)
