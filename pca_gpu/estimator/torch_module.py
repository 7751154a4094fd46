"""A model's `transform` in PyTorch's own operations, so that it passes gradients and can be traced or compiled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pca_gpu.core.model import Model
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.passes.preprocess import PEARSON_THETA


class TorchScores(torch.nn.Module):
    """The steps of a model and its projection. The buffers are float64, and are cast to the precision of each call."""

    empty: Tensor | None
    shares: Tensor
    low: Tensor | None
    high: Tensor
    mean: Tensor
    shift: Tensor
    matrix: Tensor
    bias: Tensor

    def __init__(self, model: Model, whiten: bool, fills_with_means: bool) -> None:
        super().__init__()
        asked = model.preprocessing or Preprocessing()
        self.normalize = asked.normalize
        self.log1p = asked.log1p
        self.total: Any = asked.learned.total or asked.normalize
        self.limit: Any = asked.learned.limit
        self.fills_with_means = fills_with_means

        exact = model.projection(whiten, np.dtype(np.float64))
        rounded = model.projection(whiten, np.dtype(np.float32))
        self.needs_float64 = rounded.matrix.dtype == np.float64 or bool(
            model.preprocessing and not model.bears_rounding
        )
        buffers = {
            "empty": model.empty,
            "shares": asked.learned.shares,
            "low": asked.learned.low,
            "high": asked.learned.high,
            "mean": model.mean,
            "shift": rounded.shift.astype(np.float64),  # which is then the same number in either precision
            "matrix": exact.matrix,
            "bias": exact.bias + (rounded.shift - exact.shift) @ exact.matrix,
        }
        for name, values in buffers.items():
            setattr(self, name, None if values is None else torch.nn.Buffer(torch.tensor(values)))

    def forward(self, rows: Tensor) -> Tensor:
        """The scores: float32 for float32 and narrower floats, and otherwise float64."""
        if rows.shape[-1] != len(self.mean):
            raise ValueError(f"The last axis has {rows.shape[-1]} features, but the model has {len(self.mean)}.")
        is_narrow = rows.is_floating_point() and rows.dtype != torch.float64
        dtype = torch.float32 if is_narrow else torch.float64
        rows = self._prepared(rows.to(torch.float64 if self.needs_float64 else dtype))
        with torch.autocast(rows.device.type, enabled=False):
            scores = (rows - self.shift.to(rows)) @ self.matrix.to(rows) + self.bias.to(rows)
        return scores.to(dtype)

    def _prepared(self, rows: Tensor) -> Tensor:
        if self.empty is not None:
            rows = rows.masked_fill(self.empty, 0)
        if not self.fills_with_means:
            return self._preprocessed(rows)
        gaps = rows.isnan()
        return torch.where(gaps, self.mean.to(rows), self._preprocessed(rows.masked_fill(gaps, 0)))

    def _preprocessed(self, rows: Tensor) -> Tensor:
        if self.normalize == "l2":
            rows = _divided(rows, torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float64))
        elif self.normalize == "pearson":
            expected = rows.sum(-1, keepdim=True) * self.shares.to(rows)
            variances = expected * (1 + expected / PEARSON_THETA) + torch.finfo(rows.dtype).tiny
            rows = ((rows - expected) / variances.sqrt()).clamp(-self.limit, self.limit)
        elif self.normalize is not None:
            rows = _divided(rows, rows.sum(-1, keepdim=True)) * self.total
        if self.log1p:
            rows = rows.log1p()
        if self.low is not None:
            rows = rows.clamp(self.low.to(rows), self.high.to(rows))
        return rows


def _divided(rows: Tensor, sizes: Tensor) -> Tensor:
    """Each row over its size. A row of zeros stays so."""
    return rows / sizes.masked_fill(sizes == 0, 1).to(rows)
