"""A model with fewer components than another, or with the same ones in another order or direction."""

from dataclasses import replace

import numpy as np
import scipy
from numpy.typing import NDArray

from pca_gpu.core.arrays import Floats
from pca_gpu.core.model import ImportedModel, Model


def rearranged(model: Model, places: NDArray[np.intp], signs: Floats) -> Model:
    """The components at these places, each times its sign. The variance of the others joins the residual."""
    components = model.components[places]
    components *= signs[:, None]
    kept = model.explained_variance[places]
    if isinstance(model, ImportedModel):
        return ImportedModel(components, kept, model.mean, model.scale)
    dropped = np.delete(model.explained_variance, places)
    is_skipped = dropped > kept.min(initial=np.inf)
    joining = np.where(is_skipped, dropped, np.maximum(dropped - model.pairwise_excess, 0))
    residual, shape = _joined_residual(model, joining)
    total = model.total_variance
    if model.pairwise_excess:  # the total is the trace, unless either part exceeds that
        total = max(float(model.diagonal.sum()), float(kept.sum()), residual)
    skipped = np.append([] if model.skipped_variance is None else model.skipped_variance, dropped[is_skipped])
    measured = tuple(part.rearranged(places) for part in model.sample.variations(model))
    return replace(
        model,
        components=components,
        explained_variance=kept,
        total_variance=total,
        residual_variance=residual,
        residual_shape=shape,
        skipped_variance=skipped if len(skipped) else None,
        sample=replace(model.sample, measured=measured),
    )


def _joined_residual(model: Model, dropped: Floats) -> tuple[float, Floats]:
    """The `residual_variance` and `residual_shape` once these eigenvalues have joined the residual."""
    if not dropped.any():
        return model.residual_variance, model.residual_shape
    residual = model.residual_variance + float(dropped.sum())
    powers = np.array([2, 3])
    from_earlier = model.residual_shape * (model.residual_variance / residual) ** powers
    return residual, from_earlier + ((dropped[:, None] / residual) ** powers).sum(axis=0)


def aligned(model: Model, old: Model) -> tuple[Model, Floats]:
    """The model with each component in the place and direction of its match in `old`, and the cosine of each pair.

    Components with nearly equal variance trade places from one fit to the next, so the pairs are those that together
    agree best. Components that `old` has no match for follow in their order, and null ones stay last.
    """
    cosines = old.components[: min(old.rank, model.rank)] @ model.components[: model.rank].T
    old_places, matches = scipy.optimize.linear_sum_assignment(cosines**2, maximize=True)
    agreement = cosines[old_places, matches]
    others = np.setdiff1d(np.arange(len(model.components)), matches)
    signs = np.concatenate([np.where(agreement < 0, -1.0, 1.0), np.ones(len(others))])
    return rearranged(model, np.concatenate([matches, others]), signs), np.abs(agreement)
