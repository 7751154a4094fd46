"""All of `PCA` but what scikit-learn adds. The command line uses this, and saves a second of imports."""

from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pca_gpu._util.paths import StorageOptions
from pca_gpu.core.plan import Plan
from pca_gpu.estimator.analysis import AnalysisMethods
from pca_gpu.estimator.deriving import DerivingMethods
from pca_gpu.estimator.exporting import ExportMethods
from pca_gpu.estimator.imputing import ImputingMethods
from pca_gpu.estimator.merging import MergingMethods
from pca_gpu.estimator.outputs import FileMethods, shaped_rows, shaped_scores
from pca_gpu.estimator.schema import Schema
from pca_gpu.estimator.storage import entries
from pca_gpu.estimator.storage.model_file import ModelPlace, read_model, write_model
from pca_gpu.estimator.storage.old_pickles import upgraded
from pca_gpu.fitting import driver
from pca_gpu.fitting.held import with_rows
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Reconstruction, Scores
from pca_gpu.passes.steps import checked_weights
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Rereadable, Source
from pca_gpu.sources.weight_column import split_weights

FITTED = ("_batches", "_schema", "_skips_components")  # the private state that a pickle holds as a model file's entries


class Core(AnalysisMethods, DerivingMethods, ExportMethods, FileMethods, ImputingMethods, MergingMethods):
    """Exact principal component analysis of data of any size, on a GPU or the CPU.

    The parameters from `normalize` to `feature_weight` take effect in that order as the data is read. The model keeps
    them, so every method takes raw input.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count, the share of the variance to exceed, Minka's estimate, or all.
    min_eigenvalue : float or None
        Keep only components with at least this variance. With `n_components`, the smaller count wins.
    normalize : "l2", float, "total", "pearson" or None
        Scale each row to unit length, to this total, or to the median total; or replace counts by Pearson residuals.
    log1p : bool
        Then take ``log(1 + x)``.
    standardize : bool, "pareto", "binomial" or array
        What to divide each column by. True is its standard deviation, which gives PCA of the correlation matrix;
        "pareto" is the root of that; and "binomial" is ``sqrt(2p(1 - p))``, for genotypes whose mean is ``2p``.
    scale_ddof : {0, 1}
        That deviation's divisor is n minus this: 1 as in pandas and R, 0 as in StandardScaler.
    clip : float or None
        Limit the standardised values to plus or minus this.
    feature_weight : array, mapping, "coslat" or None
        Each scaled column is multiplied by the root of its weight. A feature that a mapping does not name gets 1.
    center : bool
        If False, decompose the uncentred second moments.
    whiten : bool
        Scale the scores to unit variance.
    missing : {"raise", "drop", "mean", "pairwise", "em"}
        What a NaN means: an error, a row to leave out, or a cell to fill with its column's mean. "pairwise" takes each
        covariance from the rows that have both cells, and "em" estimates the gaps together with the components. Under
        those two, a row is scored from the cells that it has.
    svd_solver : {"auto", "covariance_eigh", "full", "randomized", "arpack"}
        All are exact. "covariance_eigh" always keeps the moments, "full" never squares the data, and the last two
        both mean block Krylov iteration.
    matmul_precision : {"auto", "float32", "float64"}
        Overrides the precision of the products in a fit. "float32" gives up the accuracy contract.
    device : str
        "auto" (the faster for this input), "cpu", "cuda" or "cuda:N".
    memory_limit : int, str or None
        Working memory, in bytes or as "2GB".
    progress : bool
        Show a progress bar on stderr during long passes.
    random_state : int, generator or None
        An integer seeds the start of an iteration. Results repeat without it too.
    tol : float
        Under ``missing="em"``, the relative error in the eigenvalues at which to stop; 0 means 0.001.
    copy, iterated_power, n_oversamples, power_iteration_normalizer
        Accepted as in scikit-learn, with no effect: input is never changed, and iterations stop when they are exact.

    Attributes
    ----------
    components_ : array of shape (n_components_, n_features_in_)
        The principal axes, in rows, by falling variance.
    explained_variance_, explained_variance_ratio_, singular_values_ : arrays of shape (n_components_,)
        Each component's variance, its share of the total, and its singular value.
    noise_variance_ : float
        The mean variance of the components not kept.
    mean_, var_, scale_ : arrays of shape (n_features_in_,)
        What is subtracted from each column, its variance, and what it is divided by (None unless standardising).
        They describe the rows as `normalize`, `log1p` and `clip` leave them.
    n_components_, n_features_in_, n_samples_, n_rows_dropped_, n_cells_filled_ : int
        The size of the fit, and what `missing` did. With weights, `n_samples_` is their sum.
    n_samples_seen_ : int
        As `n_samples_`, but `partial_fit` need not solve to give it, as in IncrementalPCA.
    feature_names_in_, unused_columns_ : sequences of str
        The names of the features, if the input had any, and of a table's other columns.
    empty_columns_ : list of str or of int
        The features that had no value at all, and were left out: their names, or for an array their numbers.
    moments_ : Moments or None
        The count, mean and scatter matrix, if the solver formed a d x d matrix.
    plan_ : Plan
        The device, solver, precision and passes that ran, and the estimated error.

    Examples
    --------
    >>> from pca_gpu import PCA
    >>> pca = PCA(n_components=1).fit([[0, 0], [3, 4], [6, 8]])
    >>> pca.components_
    array([[0.6, 0.8]])
    >>> pca.explained_variance_
    array([25.])
    >>> pca.transform([[9, 12]])
    array([[10.]])

    With ``normalize="l2"``, only the direction of a row matters:

    >>> pca = PCA(1, normalize="l2").fit([[3, 4], [40, 30]])
    >>> pca.transform([[4, 3], [400, 300]]).round(3)
    array([[0.141],
           [0.141]])
    """

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        min_eigenvalue: float | None = None,
        normalize: str | float | None = None,
        log1p: bool = False,
        standardize: Any = False,
        scale_ddof: int = 1,
        clip: float | None = None,
        feature_weight: Any = None,
        center: bool = True,
        whiten: bool = False,
        missing: str = "raise",
        svd_solver: str = "auto",
        matmul_precision: str = "auto",
        device: str = "auto",
        memory_limit: int | str | None = None,
        progress: bool = False,
        random_state: Any = None,
        copy: bool = True,
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.min_eigenvalue = min_eigenvalue
        self.normalize = normalize
        self.log1p = log1p
        self.standardize = standardize
        self.scale_ddof = scale_ddof
        self.clip = clip
        self.feature_weight = feature_weight
        self.center = center
        self.whiten = whiten
        self.missing = missing
        self.svd_solver = svd_solver
        self.matmul_precision = matmul_precision
        self.device = device
        self.memory_limit = memory_limit
        self.progress = progress
        self.random_state = random_state
        self.copy = copy
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer

    def save(
        self, path: ModelPlace, *, moments: bool = True, rows: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the model to an .npz file of plain arrays, which `pca_gpu.load` and NumPy alone can read.

        Parameters
        ----------
        path : path, URL or binary file object
        moments : bool
            Without them the file has no d x d matrix: it is smaller, but `partial_fit` cannot go on from it.
        rows : bool
            Save any rows that `partial_fit` holds in place of the moments of wide data. By default the file reveals
            only what their count, mean and covariance would.
        storage_options : dict, optional
            For a URL, the arguments of its fsspec file system. They are not saved.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).save("model.npz")
        """
        pca = copy(self)  # a snapshot, in case another thread calls `partial_fit`
        if not moments:
            pca.drop_moments()
        fit = pca._state
        options = pca._fit_options(pca._schema)  # a parameter that is not valid would make a file that does not load
        is_solved = hasattr(pca, "_model")  # with too few rows so far there are only moments, which may yet grow
        options = fit.options if is_solved else replace(options, preprocessing=fit.options.preprocessing)
        parameters = {name: getattr(pca, name) for name in sorted(vars(Core()))}  # without any that a subclass adds
        parameters |= entries.fitted_parameters(options, entries.SOLVED_WITH)
        write_model(entries.to_entries(fit, pca._schema, parameters, rows), path, storage_options)

    @classmethod
    def _load(cls, place: ModelPlace, storage_options: StorageOptions = None) -> Self:
        fit, schema, parameters = read_model(place, vars(Core()), storage_options)
        return cls(**{name: parameters[name] for name in vars(Core())})._adopt(fit, schema)

    def __getstate__(self) -> dict[str, Any]:
        """The attributes as they stand, and the fit as the entries of a model file."""
        pca = copy(self)  # a snapshot, in case another thread calls `partial_fit`
        state = {name: value for name, value in vars(pca).items() if name not in FITTED}
        if not hasattr(pca, "_batches"):
            return state
        fit = pca._state
        parameters = entries.fitted_parameters(fit.options) | {"random_state": fit.options.seed}
        stored = entries.to_entries(fit, pca._schema, parameters)
        arrays = {name: np.asarray(value) for name, value in stored.items() if name not in entries.ENTRIES}
        return state | {"_entries": stored | arrays}  # rows that were on disk are among those

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded(state)
        stored = state.pop("_entries", None)
        vars(self).update(vars(Core()) | state)
        if stored:
            entries.check_version(stored["version"], "This pickle")
            fit, schema, _ = entries.from_entries(stored, vars(Core()))
            self._adopt(fit, schema)

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the fit, which never changes."""
        new = memo[id(self)] = copy(self)
        vars(new).update({name: deepcopy(value, memo) for name, value in vars(new).items() if name not in FITTED})
        return new

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Find the components of `X`, and forget any earlier rows.

        Parameters
        ----------
        X : array, tensor, sparse matrix, data frame, path, URL, iterator of blocks, or the result of `pca_gpu.read`
            One sample a row. It is never changed.
        y : ignored
        sample_weight : array of shape (n_samples,) or str, optional
            How many times each row counts, or the name of the table's column that says so.

        Returns
        -------
        PCA
            This model.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).mean_
        array([3., 4.])
        >>> PCA(1).fit([[0, 0], [3, 4]], sample_weight=[1, 3]).mean_
        array([2.25, 3.  ])
        """
        self._options()  # a bad parameter is refused before the input is opened
        if isinstance(sample_weight, str):
            X, sample_weight = split_weights(X, sample_weight)
        source = as_source(X)
        options = self._options_for(source)
        fit = driver.fit(source, options, checked_weights(sample_weight, source.n_rows))
        return self._start_anew(fit, source)

    def partial_fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Add rows. The result equals one `fit` of all rows so far, and is solved when it is first read.

        Parameters
        ----------
        X : anything that `fit` takes
            A batch of any size, even one row.
        y : ignored
        sample_weight : array or str, optional
            As in `fit`, for this batch. By default, the column that gave earlier weights, if the batch has it.

        Returns
        -------
        PCA
            This model.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1)
        >>> for batch in ([[0, 0], [3, 4]], [[6, 8]]):
        ...     pca = pca.partial_fit(batch)
        >>> pca.explained_variance_
        array([25.])
        """
        self._options()  # a bad parameter is refused before the input is opened
        split = self._schema.split_weights if hasattr(self, "_schema") else split_weights
        X, sample_weight = split(X, sample_weight)
        with self._lock:
            self._check_takes_rows()
            if not hasattr(self, "_batches"):
                source = as_source(X)
                weights = checked_weights(sample_weight, source.n_rows)
                return self._start_anew(with_rows(None, source, self._options_for(source), weights), source)
            source = self._matched(X, adds_rows=True)
            weights = checked_weights(sample_weight, source.n_rows)
            self._batches = self._batches.with_batch(source, self._fit_options(self._schema), weights)
            if isinstance(X, Source):
                self._schema = self._schema.joined(Schema.of(X))
            return self

    def fit_transform(self, X: Any, y: object = None, sample_weight: Any = None) -> Any:
        """`fit`, then `transform`.

        Parameters
        ----------
        X : anything that `fit` takes, except an iterator
        y : ignored
        sample_weight : array or str, optional
            As in `fit`.

        Returns
        -------
        array of shape (n_samples, n_components_)
            The scores, as from `transform`.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit_transform([[0, 0], [6, 8]])
        array([[-5.],
               [ 5.]])
        """
        X, sample_weight = split_weights(X, sample_weight)
        if isinstance(X, Iterator) or not isinstance(source := as_source(X), Rereadable):
            raise ValueError(
                "fit_transform reads its input twice, and an iterator can be read once. "
                "Call fit and then transform, each with a new iterator, or pass a list of blocks."
            )
        weights = checked_weights(sample_weight, source.n_rows)
        fit, scores = driver.fit_and_score(source, self._options_for(source), weights, self.whiten)
        return self._start_anew(fit, source)._shaped_scores(scores, source)

    def transform(self, X: Any, unit_length: bool = False, unshrink: bool = False) -> Any:
        """The scores of each row: float32 for float32 and narrower floats, otherwise float64.

        Parameters
        ----------
        X : anything that `fit` takes
            With the features of the fit.
        unit_length : bool
            Scale each row of scores to length 1, so that their dot products are cosines. Scores of 0 stay so.
        unshrink : bool
            Undo the shrinkage of new rows' scores, which is large if the fit had far more features than rows.

        Returns
        -------
        array of shape (n_samples, n_components_)
            A tensor, CuPy array or Dask array for input of that kind. N-D input keeps the axes of its samples.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> pca.transform([[9, 12]])
        array([[10.]])
        """
        source = self._rows(X)
        row_map = Scores(self._model, self.whiten, unit_length=unit_length, unshrink=unshrink)
        scores = Application(row_map, self._options()).to_array(source)
        return self._shaped_scores(scores, source)

    def _shaped_scores(self, scores: Any, source: Source) -> Any:
        """The scores as the user gets them, which `set_output` can change."""
        return shaped_scores(scores, source, self.n_components_)

    def inverse_transform(self, X: Any) -> Any:
        """The rows, in the data's own units, that these scores stand for.

        Parameters
        ----------
        X : anything that `fit` takes, of shape (n_samples, n_components_)
            The scores. Of a table with columns PC1, PC2, ..., only those count.

        Returns
        -------
        array of shape (n_samples, n_features_in_)
            After a fit of N-D input, it has that input's axes.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> pca.inverse_transform([[10]])
        array([[ 9., 12.]])
        """
        source = self._scores(X)
        rows = Application(Reconstruction(self._model, self.whiten), self._options()).to_array(source)
        return shaped_rows(rows, source, self._schema)


def plan(X: Any, n_components: int | float | str | None = None, **params: Any) -> Plan:
    """How ``PCA(n_components, **params).fit(X)`` would run, and in how much memory. It reads at most a sample.

    Parameters
    ----------
    X : anything that `PCA.fit` takes, except an iterator
    n_components : int, float, "mle" or None
    **params
        Any other parameters of `PCA`.

    Returns
    -------
    Plan
        Its `device`, `solver`, `precision`, `passes` and `memory`. The fit may go on to a more accurate one.

    Examples
    --------
    >>> import numpy as np
    >>> import pca_gpu
    >>> pca_gpu.plan(np.random.default_rng(0).random((1000, 20)), 5).solver
    'covariance'
    """
    if isinstance(X, Iterator):
        raise ValueError("Planning would use up the iterator's first block. Pass one block, or an array.")
    source = as_source(X)
    return driver.preview(source, Core(n_components, **params)._options_for(source))
