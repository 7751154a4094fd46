"""The input that a model was fitted on, and matching later input to it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pca_gpu.core.features import Features, check_same_quantity, mismatch
from pca_gpu.core.grid import Grid
from pca_gpu.sources import as_source, named_paths
from pca_gpu.sources.base import Source, matched, with_na_values
from pca_gpu.sources.mapped import Mapped, with_na_as_nan
from pca_gpu.sources.read_options import NO_OPTIONS, ReadOptions, listing
from pca_gpu.sources.recognise import column_names, is_anndata, is_engine_table, is_frame, is_from, without_columns
from pca_gpu.sources.weight_column import has_column, split_weights


def is_indexed_by_numbers(index: Any) -> bool:
    """Whether it is a pandas index of numbers such as wavelengths, and not merely 0, 1, 2, ..."""
    is_numeric = is_from(index, "pandas.Index") and index.dtype.kind in "iuf"
    return is_numeric and not np.array_equal(index, np.arange(len(index)))


@dataclass(frozen=True)
class Schema:
    """A model's features, and how they were taken from its input."""

    n_features: int
    feature_names: tuple[str, ...] | None
    unused_columns: tuple[str, ...] = ()
    vector_column: str | None = None  # the list column that held the features, if one did
    numbered_columns: tuple[str, ...] | None = None  # what `read` calls the features of a table without a header
    axes: Grid | None = None  # of the features, if the input was N-D or had named axes
    mapped_from: tuple[str, ...] | None = None  # if the input went through `map`, the columns that the function took
    passed_over: tuple[str, ...] = ()  # the unused columns that held no numbers
    read_options: ReadOptions = NO_OPTIONS  # for later paths; the `na_values` hold for all later input
    weight_column: str | None = None

    @classmethod
    def of(cls, source: Source) -> "Schema":
        return cls(
            n_features=source.n_features,
            feature_names=source.feature_names,
            unused_columns=() if source.sample_grid else source.columns.unused,  # coordinates are no columns
            vector_column=source.columns.vector,
            numbered_columns=source.columns.numbered,
            axes=source.grid if source.grid and source.grid.size == source.n_features else None,
            mapped_from=source.origin.mapped_from,
            passed_over=() if source.columns.vector else source.columns.passed_over,
            read_options=source.origin.options,
            weight_column=source.columns.weights,
        )

    @property
    def na_values(self) -> tuple[str, ...]:
        return self.read_options.na_values

    @property
    def dataset(self) -> str | None:
        return self.read_options.dataset

    @property
    def features(self) -> Features:
        return Features(self.n_features, self.feature_names, self.axes)

    @property
    def grid(self) -> Grid | None:
        """The shape that results take, unless they are plain matrices."""
        return None if self.axes is None or self.axes.is_matrix else self.axes

    @property
    def labels(self) -> tuple[str, ...]:
        """What to call each feature: by its name or its coordinates, or else x0, x1, ... as in scikit-learn."""
        if self.grid and self.grid.is_labelled:
            return self.grid.labels
        return self.feature_names or self.numbered_columns or tuple(f"x{column}" for column in range(self.n_features))

    def joined(self, other: "Schema") -> "Schema":
        """This schema after rows of another were added: their marks of a gap, weight column and units hold too."""
        if self.axes and other.axes and other.axes is not self.axes:
            return replace(self, axes=self.axes.completed_by(other.axes)).joined(replace(other, axes=None))
        if other.na_values == self.na_values and other.weight_column in (None, self.weight_column):
            return self
        options = replace(self.read_options, na_values=tuple(dict.fromkeys([*self.na_values, *other.na_values])))
        return replace(self, read_options=options, weight_column=other.weight_column or self.weight_column)

    def opened(self, data: Any, **stated: Any) -> Any:
        """A bare path, read as the fit's input was but for the `stated` options. Most other input stays as it is."""
        if not self._needs_read(data):
            return data
        from pca_gpu.sources.reading import read, read_as_fitted

        if is_engine_table(data):  # which often has several columns of vectors
            return read(data, columns=self.vector_column or self.feature_names, na_values=self.na_values)
        options = self.read_options
        if not named_paths(data):
            options = ReadOptions(dataset=self.dataset, na_values=self.na_values)
        elif self.axes:  # which tell the features from the samples
            options = replace(options, sample_dims=())
        return read_as_fitted(data, options, self.features, **stated)

    def split_weights(self, data: Any, sample_weight: Any) -> tuple[Any, Any]:
        """A later batch and its weights, which by default come from the fit's weight column if the batch has it."""
        if self.weight_column is None and not isinstance(sample_weight, str):
            return data, sample_weight
        data = self.opened(data)
        if sample_weight is None and self.weight_column and has_column(data, self.weight_column):
            sample_weight = self.weight_column
        if isinstance(sample_weight, str) and sample_weight in (self.feature_names or self.numbered_columns or ()):
            raise ValueError(f"Column {sample_weight!r} is a feature of this model, so it cannot hold the weights.")
        return split_weights(data, sample_weight)

    def matched(self, data: Any, adds_rows: bool = False) -> Source:
        """The source for `data`. Files and AnnData objects are matched by name; anything else must already agree."""
        data = self.opened(data)
        if (
            self.axes
            and len(self.axes.dims) == 1
            and self.axes.coords
            and is_indexed_by_numbers(getattr(data, "columns", None))
        ):
            data = data.rename(columns=str)  # which are then matched to the coordinate
        if is_anndata(data):
            from pca_gpu.sources.cells import cells_source

            data = cells_source(data, as_source, self.feature_names, self.dataset)
        if self.grid:
            from pca_gpu.sources.cubes.opening import cubes_for

            data = cubes_for(data, self.grid, self.na_values)
        source = with_na_values(as_source(without_columns(data, self.unused_columns)), self.na_values)
        if adds_rows and (late := [name for name in self.passed_over if name in (source.feature_names or ())]):
            raise ValueError(
                f"Column {listing(late)} held no numbers in the first batch, and so is not a feature, but holds some "
                "in this one. Start again with read(..., columns=...) to make it one, or leave it out with `exclude`."
            )
        if isinstance(source, Mapped) and (names := self.mapped_from):
            source = source.taking(names)
        elif self.mapped_from is None:
            source = matched(source, self.features, "the model")
        self.check(Schema.of(source))
        return with_na_as_nan(source, self.na_values)

    def _needs_read(self, data: Any) -> bool:
        """Whether it is a path, or only `read` would find the fit's dataset, its marks of a gap, or its vectors."""
        if isinstance(data, Source):
            return False
        if named_paths(data) or is_engine_table(data) or (self.dataset and is_from(data, "xarray.Dataset")):
            return True
        if not ((self.na_values or self.vector_column) and is_frame(data)):
            return False
        needed = (self.vector_column,) if self.vector_column else self.feature_names
        return needed is not None and set(needed) <= set(column_names(data))

    def check(self, other: "Schema") -> None:
        """Refuse features that are not these, in this order."""
        self.check_mapped(other)
        self.features.check_same(other.features)

    def check_mergeable(self, other: "Schema") -> None:
        self.check(other)
        other.check_mapped(self)
        if self.axes and other.axes:
            check_same_quantity(other.axes, "The other model", self.axes, "this one")

    def check_mapped(self, other: "Schema") -> None:
        if self.mapped_from is not None and other.mapped_from is None:
            raise ValueError(
                "This PCA was fitted on read(...).map(function), and a model does not keep the function. In Python, "
                "pass read(X).map(function) here too or, if X has been through it already, read(X).map(lambda x: x)."
            )
        is_mapped_already = other.mapped_from == self.feature_names == other.feature_names
        if self.mapped_from and other.mapped_from and self.mapped_from != other.mapped_from and not is_mapped_already:
            raise ValueError(mismatch(self.mapped_from, other.mapped_from))
