"""The columns that a model was fitted on, and matching later input to them."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from pca_gpu.core.grid import Grid
from pca_gpu.sources import as_source, named_paths
from pca_gpu.sources.base import Source, selected, with_na_values
from pca_gpu.sources.mapped import Mapped, with_na_as_nan
from pca_gpu.sources.read_options import listing
from pca_gpu.sources.recognise import column_names, is_anndata, is_frame, is_from, without_columns

MOST_NAMES = 5  # of each kind in a message, as in scikit-learn


@dataclass(frozen=True)
class Schema:
    n_features: int
    feature_names: tuple[str, ...] | None
    unused_columns: tuple[str, ...]
    vector_column: str | None  # the list column that held the features, if one did
    na_values: tuple[str, ...]  # what marked a missing value in the fit, and so does in all later input
    numbered_columns: tuple[str, ...] | None = None  # what `read` calls the features of a table without a header
    grid: Grid | None = None  # the axes of the features, if the input was N-D
    mapped_from: tuple[str, ...] | None = None  # if the input went through `map`, the columns that the function took
    passed_over: tuple[str, ...] = ()  # the unused columns that held no numbers
    dataset: str | None = None  # the array or sheet that was chosen by name

    @classmethod
    def of(cls, source: Source) -> "Schema":
        return cls(
            n_features=source.n_features,
            feature_names=source.feature_names,
            unused_columns=() if source.sample_grid else source.columns.unused,  # coordinates are no columns
            vector_column=source.columns.vector,
            na_values=source.origin.na_values,
            numbered_columns=source.columns.numbered,
            grid=source.grid if source.grid and source.grid.size == source.n_features else None,
            mapped_from=source.origin.mapped_from,
            passed_over=() if source.columns.vector else source.columns.passed_over,
            dataset=source.origin.dataset,
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """The features' columns, or for an array x0, x1, ... as in scikit-learn."""
        if self.grid and self.grid.is_labelled:
            return self.grid.labels
        return self.feature_names or self.numbered_columns or tuple(f"x{column}" for column in range(self.n_features))

    def with_na_values(self, na_values: tuple[str, ...]) -> "Schema":
        """The marks of a missing value in rows that are added hold for later input too."""
        return replace(self, na_values=tuple(dict.fromkeys([*self.na_values, *na_values])))

    def matched(self, data: Any, adds_rows: bool = False) -> Source:
        """The source for `data`. Files and AnnData objects are matched by name; anything else must already agree."""
        if self._needs_read(data):
            from pca_gpu.sources.reading import read_preferring

            data = read_preferring(self.dataset, data, na_values=self.na_values or None)
        if is_anndata(data):
            from pca_gpu.sources.cells import cells_source

            data = cells_source(data, as_source, self.feature_names, self.dataset)
        if self.grid:
            from pca_gpu.sources.cubes.opening import read_on_grid

            data = read_on_grid(data, self.grid, "the model", self.na_values)
        source = with_na_values(as_source(without_columns(data, self.unused_columns)), self.na_values)
        if adds_rows and (late := [name for name in self.passed_over if name in (source.feature_names or ())]):
            raise ValueError(
                f"Column {listing(late)} held no numbers in the first batch, and so is not a feature, but holds some "
                "in this one. Start again with read(..., columns=...) to make it one, or leave it out with `exclude`."
            )
        if isinstance(source, Mapped) and (names := self.mapped_from):
            source = source.taking(names)
        elif self.feature_names and self.mapped_from is None:
            source = selected(source, self.feature_names)
        self.check(Schema.of(source))
        return with_na_as_nan(source, self.na_values)

    def _needs_read(self, data: Any) -> bool:
        """Whether only `read` would find the fit's dataset, its marks of a missing value, or its vectors."""
        if isinstance(data, Source):
            return False
        if self.dataset and (named_paths(data) or is_from(data, "xarray.Dataset")):
            return True
        if not (self.na_values or self.vector_column):
            return False
        if not is_frame(data):
            return bool(named_paths(data))
        needed = (self.vector_column,) if self.vector_column else self.feature_names
        return needed is not None and set(needed) <= set(column_names(data))

    def check(self, other: "Schema") -> None:
        """Compare columns, in scikit-learn's words, which pipelines filter warnings by."""
        self.check_mapped(other)
        fitted = self.feature_names
        given = other.feature_names
        if fitted and given and fitted != given:
            raise ValueError(_mismatch(fitted, given))
        if self.grid and other.grid:
            self.grid.check_same(other.grid)
        if other.n_features != self.n_features:
            raise ValueError(
                f"X has {other.n_features} features, but PCA is expecting {self.n_features} features as input."
            )
        if fitted and not given:
            warnings.warn("X does not have valid feature names, but PCA was fitted with feature names", stacklevel=5)
        if given and not fitted:
            warnings.warn("X has feature names, but PCA was fitted without feature names", stacklevel=5)

    def check_mergeable(self, other: "Schema") -> None:
        self.check(other)
        other.check_mapped(self)
        if self.grid and other.grid:
            from pca_gpu.sources.cubes.cube import check_same_quantity

            check_same_quantity(other.grid, "The other model", self.grid, "this one")

    def check_mapped(self, other: "Schema") -> None:
        if self.mapped_from is not None and other.mapped_from is None:
            raise ValueError(
                "This PCA was fitted on read(...).map(function), and a model does not keep the function. In Python, "
                "pass read(X).map(function) here too or, if X has been through it already, read(X).map(lambda x: x)."
            )
        is_mapped_already = other.mapped_from == self.feature_names == other.feature_names
        if self.mapped_from and other.mapped_from and self.mapped_from != other.mapped_from and not is_mapped_already:
            raise ValueError(_mismatch(self.mapped_from, other.mapped_from))


def _mismatch(fitted: tuple[str, ...], given: tuple[str, ...]) -> str:
    message = ""
    for heading, names in (
        ("Feature names unseen at fit time", sorted(set(given) - set(fitted))),
        ("Feature names seen at fit time, yet now missing", sorted(set(fitted) - set(given))),
    ):
        if names:
            shown = names if len(names) <= MOST_NAMES else [*names[:MOST_NAMES], "..."]
            message += f"{heading}:\n" + "".join(f"- {name}\n" for name in shown)
    message = message or "Feature names must be in the same order as they were in fit.\n"
    return "The feature names should match those that were passed during fit.\n" + message
