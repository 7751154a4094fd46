"""The rules for gaps: one object for each value of `missing`. The rest of the code asks them, and never their name."""

import warnings
from dataclasses import dataclass, replace

MOST_FEATURES_FOR_ALL = 64  # under EM with all components, a step's work grows as the cube of the features
MANY_DROPPED = 0.25  # of the rows
FEW_ROWS = 4  # so many dropped ones are never worth a warning


@dataclass(frozen=True)
class GapRule:
    """What a fit and its model do about a missing cell. The defaults describe ``missing="raise"``."""

    name: str
    allows_gaps: bool = False  # if so, every pass looks for them, and a column with no value at all is left out
    drops_rows: bool = False
    fills_with_means: bool = False  # the moments then have a marker column for each feature
    scores_from_other_cells: bool = False  # a row's scores come from the cells that it has
    by_least_squares: bool = False  # which it fits as closely as it can, with no allowance for their noise
    keeps_pairs: bool = False  # each pair of columns has its own moments, so the fit needs d x d matrices in float64
    iterates: bool = False  # the fit reads all of the rows many times, and has no moments
    n_matrices: int = 6  # of d x d cells, that one pass to the moments holds

    @property
    def counts_incomplete_rows(self) -> bool:
        return self.allows_gaps and not self.drops_rows

    @property
    def scores_filled_rows(self) -> bool:
        """Whether a row is scored with the fitted means in its gaps."""
        return self.fills_with_means and not self.scores_from_other_cells

    def check_normalize(self) -> None:
        """Refuse to normalise rows if this rule estimates their gaps."""
        if self.scores_from_other_cells:
            raise ValueError(
                f"normalize needs each row's whole total or length, which a gap hides from missing={self.name!r}. "
                "Normalise the rows beforehand, or pass missing='drop'."
            )

    def check_fit(self, n_features: int, center: bool, keeps_all: bool) -> None:
        """Refuse a fit that this rule cannot make."""
        if self.iterates and not center:
            raise ValueError(
                "missing='em' estimates the means too. Leave out center=False, or pass missing='pairwise'."
            )
        if self.iterates and keeps_all and n_features > MOST_FEATURES_FOR_ALL:
            raise ValueError(
                f"missing='em' estimates gaps from a few components, and cannot find all {n_features:,}. Pass a count "
                "or a share as n_components (-k), or pass missing='pairwise'."
            )

    def check_batches(self) -> None:
        """Refuse `partial_fit` if this rule cannot take rows a batch at a time."""
        if self.iterates:
            raise ValueError(
                "missing='em' reads all of the rows many times, so it cannot take them a batch at a time. Call fit, "
                "which takes paths and iterators too, or pass missing='pairwise'."
            )


RAISE = GapRule("raise")
DROP = GapRule("drop", allows_gaps=True, drops_rows=True)
MEAN = GapRule("mean", allows_gaps=True, fills_with_means=True, n_matrices=16)
PAIRWISE = GapRule("pairwise", allows_gaps=True, scores_from_other_cells=True, keeps_pairs=True, n_matrices=24)
EM = GapRule("em", allows_gaps=True, scores_from_other_cells=True, iterates=True)
# A sample filled with means would drift towards the origin, which looks like admixture. This is smartpca's lsqproject.
MEAN_OF_GENOTYPES = replace(MEAN, scores_from_other_cells=True, by_least_squares=True)
GAP_RULES = {rule.name: rule for rule in (RAISE, DROP, MEAN, PAIRWISE, EM)}


def warn_of_dropped_rows(n_dropped: int, n_kept: int) -> None:
    """Say so if ``missing="drop"`` has cost much of the data, as a single column with many gaps can."""
    if n_dropped > max(FEW_ROWS, MANY_DROPPED * (n_dropped + n_kept)):
        warnings.warn(
            f"missing='drop' left out {n_dropped:,} of the {n_dropped + n_kept:,} rows. One gap costs its whole row, "
            "so leave out the features that have many, or pass missing='pairwise' or 'em' to use every cell.",
            stacklevel=2,
        )
