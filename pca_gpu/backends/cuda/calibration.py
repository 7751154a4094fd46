"""Measuring a card's rates, in a fraction of a second, and keeping them on disk."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from pca_gpu._util.atomic import replacing
from pca_gpu.backends.cuda import blas, digits, launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.packed import SparseRows
from pca_gpu.backends.cuda.rates import Rates

TRIALS = 3  # the best counts, since another process may be using the card
REPEATS = 4  # in a trial, so that the wait at its end is a small part of it
MOST_PROCESSORS = 128  # the problems grow with the card, up to this size
MEBIBYTE = 1 << 20

_measured: dict[int, Rates | None] = {}


def rates_of(card: Card) -> Rates:
    """What plans go by. This does not touch the GPU."""
    measured = cached(card)
    rates = card.assumed_rates.corrected(measured) if measured else card.assumed_rates
    return replace(rates, int8=0) if digits.have_failed(card) else rates


def cached(card: Card) -> Rates | None:
    if card.index not in _measured:
        _measured[card.index] = None
        with suppress(OSError, TypeError, ValueError):  # a file that is missing or damaged is measured again
            _measured[card.index] = _read(cache_file(card))
    return _measured[card.index]


def _read(file: Path) -> Rates:
    stored = dict(json.loads(file.read_text()))
    rates = {name: float(rate) for name, rate in stored.items()}
    for name, rate in rates.items():
        lacks_integers = name == "int8" and rate == 0
        if not (0 < rate < np.inf or lacks_integers):
            raise ValueError(f"The rate of {name} cannot be {rate}.")
    return Rates(**rates)


def calibrate(card: Card) -> Rates:
    """Measure the current GPU, which is `card`, and remember the result."""
    rates = _measured[card.index] = _measure(card)
    with suppress(OSError):  # with no folder to write to, each process measures for itself
        cache_file(card).parent.mkdir(parents=True, exist_ok=True)
        with replacing(cache_file(card)) as temporary:
            temporary.write_text(json.dumps(asdict(rates)))
    return rates


def cache_file(card: Card) -> Path:
    key = repr((card.name, card.n_processors, runtime.driverGetVersion(), cupy.__version__))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pca_gpu")
    return folder / f"rates-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _measure(card: Card) -> Rates:
    scale = min(card.n_processors, MOST_PROCESSORS)
    has_integers = card.assumed_rates.int8 and digits.are_usable(card)
    return Rates(
        memory=_memory_rate(n_bytes=scale * MEBIBYTE),
        float32=_product_rate(np.float32, size=32 * scale),
        float64=_product_rate(np.float64, size=16 * scale),
        int8=_product_rate(np.int8, size=32 * scale) if has_integers else 0,
        gather=_gather_rate(size=256 * scale),
        link=_link_rate(n_bytes=scale * MEBIBYTE // 4),
        eigh_columns=_eigh_rate(size=4 * scale),
    )


def _seconds(call: Callable[[], object]) -> float:
    stream = cupy.cuda.get_current_stream()
    call()  # the first one may load or compile a kernel
    times = []
    for _ in range(TRIALS):
        stream.synchronize()
        started = perf_counter()
        for _ in range(REPEATS):
            call()
        stream.synchronize()
        times.append(perf_counter() - started)
    return min(times) / REPEATS


def _memory_rate(n_bytes: int) -> float:
    source = cupy.zeros(n_bytes // 8)
    return 2 * n_bytes / _seconds(source.copy)


def _product_rate(dtype: type, size: int) -> float:
    rows = cupy.ones((size, size), dtype)
    out = cupy.empty((size, size), np.int32 if dtype is np.int8 else dtype)
    return 2 * size**3 / _seconds(lambda: blas.multiply(rows, rows.T, out))


def _gather_rate(size: int, per_row: int = 128, n_vectors: int = 16) -> float:
    columns = cupy.asarray(np.random.default_rng(0).integers(0, size, size * per_row, np.int32))
    rows = SparseRows(cupy.ones(len(columns), np.float32), columns, cupy.arange(size + 1) * per_row, size)
    vectors = cupy.ones((size, n_vectors), np.float32)
    return 4 * n_vectors * rows.nnz / _seconds(lambda: launches.sparse_product(rows, vectors))


def _link_rate(n_bytes: int) -> float:
    pinned = cupyx.empty_pinned(n_bytes, np.uint8)
    target = cupy.empty(n_bytes, np.uint8)
    arguments = (target.data.ptr, pinned.ctypes.data, n_bytes, runtime.memcpyHostToDevice)
    return n_bytes / _seconds(lambda: runtime.memcpyAsync(*arguments, cupy.cuda.get_current_stream().ptr))


def _eigh_rate(size: int) -> float:
    noise = np.random.default_rng(0).standard_normal((size, size))
    matrix = cupy.asarray(noise + noise.T)
    return size / _seconds(lambda: cupy.linalg.eigh(matrix))
