"""Matrices as pictures: covariance, correlation, loadings, and components that are images."""

from collections.abc import Sequence
from math import prod

import numpy as np
from matplotlib.axes import Axes

from pca_gpu.analysis import tables
from pca_gpu.core.arrays import Floats
from pca_gpu.estimator.core import Core
from pca_gpu.plots.canvas import (
    DIVERGING,
    INK,
    MOST_NAMES,
    add_colorbar,
    add_note,
    axes_for,
    name_ticks,
    need_components,
    spread_out,
    strongest,
)

MOST_CELLS_ACROSS = 300
MOST_NUMBERED_CELLS = 150


def correlation(pca: Core, ax: Axes | None = None) -> Axes:
    """The data's correlation matrix. Many features are sampled evenly, and grouped if their order means little."""
    return _association(pca, ax, "correlation")


def covariance(pca: Core, ax: Axes | None = None) -> Axes:
    """The data's covariance matrix, laid out as in `correlation`."""
    return _association(pca, ax, "covariance")


def _association(pca: Core, ax: Axes | None, kind: str) -> Axes:
    moments, labels, notes = pca.moments_, pca._schema.labels, []
    shown = spread_out(len(labels), MOST_CELLS_ACROSS)
    if len(shown) < len(labels):
        notes.append(f"{len(shown)} of {len(labels):,} features")
    if len(shown) > MOST_NAMES and pca.n_components_:
        # Neighbours go together in a spectrum or an image. Otherwise the order hides the structure.
        neighbours = tables.association(moments, "correlation", shown).diagonal(1)
        if np.abs(neighbours).mean() < 0.5:
            strengths = tables.loadings(pca._model, "correlations", slice(20))[shown]
            leading = np.abs(strengths).argmax(axis=1)
            shown = shown[np.lexsort((-strengths[np.arange(len(shown)), leading], leading))]
            notes.append("grouped by component")
    matrix, names = tables.association(moments, kind, shown), [labels[column] for column in shown]
    ax = axes_for(ax, (7.2, 6.2))
    _heatmap(ax, matrix, names, kind, 1 if kind == "correlation" else None, "equal")
    name_ticks(ax.xaxis, names, rotation=90, rotation_mode="anchor", ha="right", va="center")
    add_note(ax, ", ".join(notes))
    return ax


def loadings(
    pca: Core,
    ax: Axes | None = None,
    *,
    kind: str = "weights",
    max_components: int = 10,
    max_features: int = MOST_NAMES,
) -> Axes:
    """The first components' loadings, as in `PCA.loadings`. Of many features it shows each component's strongest."""
    need_components(pca.n_components_, 1)
    matrix, labels = tables.loadings(pca._model, kind, slice(max_components)), pca._schema.labels
    shown = np.arange(len(labels))
    if len(labels) > max_features:
        shown = strongest(matrix, max_features)
        shown = shown[np.argsort(np.abs(matrix[shown]).argmax(axis=1), kind="stable")]
    ax = axes_for(ax, (6.4, 2.4 + 0.11 * min(len(shown), MOST_NAMES)))
    limit = 1 if kind == "correlations" else None
    _heatmap(ax, matrix[shown], [labels[row] for row in shown], kind[:-1], limit, "auto")
    name_ticks(ax.xaxis, tables.component_names(matrix.shape[1]))
    if len(shown) < len(labels):
        add_note(ax, f"the {len(shown)} strongest of {len(labels):,} features")
    return ax


def _heatmap(ax: Axes, matrix: Floats, names: Sequence[str], label: str, limit: float | None, aspect: str) -> None:
    limit = limit or float(np.abs(matrix).max()) or 1
    colors, low = ("Reds", 0.0) if label == "contribution" else (DIVERGING, -limit)
    picture = ax.imshow(matrix, colors, vmin=low, vmax=limit, aspect=aspect, interpolation="nearest")  # type: ignore[arg-type]
    add_colorbar(ax, picture, label)
    name_ticks(ax.yaxis, names)
    ax.spines[:].set_visible(False)
    if matrix.size <= MOST_NUMBERED_CELLS and matrix.shape[1] <= 10:
        for (row, column), value in np.ndenumerate(matrix):
            text = f"{value:z.2f}" if 0.1 <= limit < 10 else f"{value:z.2g}"
            color = "white" if abs(value) > 0.6 * limit else INK
            ax.text(column, row, text, ha="center", va="center", fontsize=7, color=color)


def images(pca: Core, shape: Sequence[int], ax: Axes | None = None, *, max_components: int = 12) -> Axes:
    """The first components, each folded to `shape`: (height, width), or (height, width, 3) for colour."""
    need_components(pca.n_components_, 1)
    if len(shape) < 2 or tuple(shape[2:]) not in ((), (1,), (3,)) or prod(shape) != pca.n_features_in_:
        raise ValueError(
            f"shape must be (height, width) or (height, width, 3), with {pca.n_features_in_} cells, but is {shape}."
        )
    components, (height, width) = pca.components_[:max_components], shape[:2]
    across = int(np.clip(np.ceil(np.sqrt(1.3 * len(components) * height / width)), 1, len(components)))
    down, pitch = -(-len(components) // across), (1.08 * width, height + 0.2 * max(width, height))
    ax = axes_for(ax, (6.4, float(np.clip(6.4 * down * pitch[1] / (across * pitch[0]), 1.5, 8))))
    for number, (component, share) in enumerate(zip(components, pca.explained_variance_ratio_, strict=False)):
        left, top = number % across * pitch[0], number // across * pitch[1]
        tile = 0.5 + component.reshape(shape) / (2 * np.abs(component).max())
        ax.imshow(tile, "gray", vmin=0, vmax=1, extent=(left, left + width, top + height, top), interpolation="nearest")
        ax.text(
            left + width / 2, top - 0.02 * height, f"PC{number + 1}  {share:.1%}", ha="center", va="bottom", fontsize=8
        )
    ax.set(xlim=(0, across * pitch[0]), ylim=(down * pitch[1] - (pitch[1] - height), height - pitch[1]))
    ax.set_axis_off()
    return ax
