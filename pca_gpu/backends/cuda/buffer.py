"""Gathering short batches on the GPU."""

import cupy
import numpy as np

from pca_gpu.backends.base import LARGEST_GATHERED, RowBuffer
from pca_gpu.backends.cuda import launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.packed import BFloat16Rows
from pca_gpu.core.arrays import Matrix


class DeviceRowBuffer(RowBuffer):
    """A batch costs one launch and one wait, after which its owner may overwrite it."""

    def __init__(self, card: Card, like: Matrix, n_rows: int) -> None:
        shape = (n_rows, like.shape[1])
        is_bfloat16 = isinstance(like, BFloat16Rows)
        super().__init__(BFloat16Rows(cupy.empty(shape, np.uint16)) if is_bfloat16 else cupy.empty(shape, like.dtype))
        self._card = card
        self._refused = cupy.zeros(1, np.int32)

    def takes(self, values: Matrix) -> bool:
        return super().takes(values) and values.device.id == self._card.index

    def copy(self, values: Matrix, target: Matrix) -> bool:
        with cupy.cuda.Device(self._card.index):
            launches.copy_rows(self._card, values, LARGEST_GATHERED, target, self._refused)
            return not self._refused.get()[0]
