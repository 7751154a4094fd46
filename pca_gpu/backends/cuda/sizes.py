"""How the work is cut up: into blocks, pieces, slabs and strips. Needs no CuPy.

A piece is what is on the GPU at one time. Its rows are multiplied as a batch of slabs, which fills the GPU where one
tall product cannot. The Gram matrix is formed a strip of its rows at a time, each only as far as the diagonal.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

SHARE_OF_FREE_MEMORY = 0.8
TRANSFER_BYTES = 32 << 20
BLOCK_BYTES = 128 << 20
PANEL_BYTES = 512 << 20
LONG_PIECE_BYTES = 4 << 30
SORT_BYTES = 32  # of scratch memory for each sparse entry that is transposed

FLOAT32_TERMS = 2048  # the most products to add up in float32 before going on in float64
NARROW_THREADS = 192  # as in narrow_gram.cu
NARROW_DEPTH = 6  # the same
NARROW_TILES = 16  # along each side of narrow_gram.cu's matrix, at most: a thread has to own each tile of the triangle
STRIP_ROWS = 128  # a multiple of cuBLAS's own tiles
MOST_STRIPS = 8  # more would save a few products, but take more calls and fill the GPU less

DIGIT_COLUMNS = 16  # owned by a block of round_digits.cu, and the multiple that the tensor cores want
DIGIT_ROWS = 256  # rounded by such a block at a time
CHUNK_ROWS = 2048  # owned by such a block
MOST_SLAB_ROWS = 2**17 - DIGIT_ROWS  # an int32 holds fewer than 2**17 products of two digits
LEAST_SLAB_ROWS = 8192
SLAB_ROWS_PER_COLUMN = 64  # so that a slab's products are small beside its digits
TILE = 128  # the side of the part of a product that cuBLAS gives one multiprocessor at a time
TILE_ROWS = 1024  # that take about as long to multiply as a tile's results take to write and add up
SAMPLE_ROWS = 4096  # whose peaks are the guess for a piece's


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, multiple: int) -> int:
    return ceil_div(total, multiple) * multiple


@dataclass(frozen=True)
class Budgets:
    """The most bytes for each purpose."""

    transfer: int  # copied at a time
    block: int  # asked of a source at a time
    panel: int  # allocated for the work on one piece
    long_piece: int  # the same for integer and sparse products, whose pieces must be long to fill the GPU

    @classmethod
    def within(cls, memory: int) -> "Budgets":
        def share(divisor: int, most: int) -> int:
            # As a power of two it seldom moves with what is free, nor do the results' last bits.
            return min(most, 1 << (max(memory // divisor, 1).bit_length() - 1))

        return cls(
            transfer=share(32, TRANSFER_BYTES),
            block=share(4, BLOCK_BYTES),
            panel=share(8, PANEL_BYTES),
            long_piece=share(4, LONG_PIECE_BYTES),
        )


def is_narrow_gram(n_columns: int, real: np.dtype, weighted: bool) -> bool:
    """Whether narrow_gram.cu forms the matrix. Weights come from the host, which takes longer than a second read."""
    return not weighted and n_columns <= NARROW_TILES * 32 // real.itemsize


def narrow_gram_blocks(n_rows: int, n_columns: int, real: np.dtype, n_processors: int) -> int:
    """Whole waves of blocks, and enough that no thread adds up more than `FLOAT32_TERMS` products."""
    pack = 16 // real.itemsize
    n_tiles = ceil_div(n_columns, 2 * pack)
    n_groups = NARROW_THREADS // (n_tiles * (n_tiles + 1) // 2)
    chunk_rows = NARROW_THREADS // ceil_div(n_columns, pack) * NARROW_DEPTH
    least_rows = max(chunk_rows, 2 * n_columns)  # with fewer, a block's slab would outweigh its input
    return min(ceil_div(n_rows, least_rows), round_up(ceil_div(n_rows, n_groups * FLOAT32_TERMS), 2 * n_processors))


def narrow_scratch_per_row(n_columns: int) -> int:
    return ceil_div(8 * (n_columns + 2) * n_columns, FLOAT32_TERMS)


@dataclass(frozen=True)
class Slabs:
    """How one piece is multiplied by its transpose."""

    count: int
    rows: int  # in each; the last is padded with zeros
    width: int  # of the matrix of products
    strip_rows: int

    @classmethod
    def of_floats(cls, n_rows: int, n_columns: int, real: np.dtype) -> "Slabs":
        most_rows = max(FLOAT32_TERMS, 4 * n_columns) if real == np.float64 else FLOAT32_TERMS
        count = ceil_div(n_rows, most_rows)
        strip_rows = round_up(ceil_div(n_columns, MOST_STRIPS), STRIP_ROWS)
        return cls(count, round_up(ceil_div(n_rows, count), 4), n_columns, min(strip_rows, n_columns))

    @staticmethod
    @lru_cache(maxsize=64)
    def of_digits(n_rows: int, n_columns: int, n_digits: int, n_processors: int, spare_bytes: int) -> "Slabs":
        """The cut that the multiprocessors get through soonest, with `spare_bytes` for the products of more slabs.

        Each column's digits lie side by side, and no strip parts them.
        """
        width = n_digits * round_up(n_columns, DIGIT_COLUMNS)
        fewest = ceil_div(n_rows, _digit_slab_rows(n_columns))
        most = fewest + min(n_processors - 1, spare_bytes // (4 * width**2), n_rows // TILE_ROWS)
        lengths = {round_up(ceil_div(n_rows, count), DIGIT_ROWS) for count in range(fewest, most + 1)}
        heights = {round_up(ceil_div(width, count), math.lcm(n_digits, TILE)) for count in range(1, MOST_STRIPS + 1)}
        cuts = [
            Slabs(ceil_div(n_rows, rows), rows, width, min(width, max(height, n_digits * TILE)))
            for rows in sorted(lengths)
            for height in sorted(heights)
        ]
        return min(cuts, key=lambda cut: cut.waves(n_processors) * (cut.rows + TILE_ROWS))

    @property
    def tiles(self) -> list[int]:
        """How many each strip's batch of products has."""
        return [self.count * ceil_div(bottom - top, TILE) * ceil_div(bottom, TILE) for top, bottom in self.strips]

    def waves(self, n_processors: int) -> int:
        """How many times the multiprocessors each take a tile. Some stand idle in a strip's last wave."""
        return sum(ceil_div(n_tiles, n_processors) for n_tiles in self.tiles)

    @property
    def n_chunks(self) -> int:
        """How many runs of rows round_digits.cu gives a block each."""
        return self.count * ceil_div(self.rows, CHUNK_ROWS)

    @property
    def strips(self) -> list[tuple[int, int]]:
        """The first row of each, and the row after its last."""
        return [(top, min(top + self.strip_rows, self.width)) for top in range(0, self.width, self.strip_rows)]


def digit_scratch_per_row(n_columns: int, n_digits: int) -> int:
    """A row's digits, and its share of its slab's int32 products."""
    width = n_digits * round_up(n_columns, DIGIT_COLUMNS)
    return width + ceil_div(4 * width**2, _digit_slab_rows(n_columns))


def _digit_slab_rows(n_columns: int) -> int:
    return min(MOST_SLAB_ROWS, max(LEAST_SLAB_ROWS, round_up(SLAB_ROWS_PER_COLUMN * n_columns, DIGIT_ROWS)))
