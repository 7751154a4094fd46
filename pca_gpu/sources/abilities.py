"""The abilities are in `base`."""

from pca_gpu.sources.base import ColumnReadable, InMemory, Rereadable, carrying, for_fitting

__all__ = ["ColumnReadable", "InMemory", "Rereadable", "carrying", "for_fitting"]
