"""Merging two models, or those of all the ranks of a `torch.distributed` group."""

import pickle
from copy import copy
from typing import Any, Self
from uuid import uuid4

from pca_gpu._util.extras import require
from pca_gpu.estimator.fitted import FittedState


class MergingMethods(FittedState):
    """The methods of `PCA` that add the rows of other models."""

    def merge(self, other: "MergingMethods") -> Self:
        """Add the rows that `other` has seen, which is left as it is.

        Parameters
        ----------
        other : PCA
            A model of the same features, perhaps from another process.

        Returns
        -------
        PCA
            This model, which now equals one `fit` of both sets of rows.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> first = PCA(1).fit([[0, 0], [3, 4]])
        >>> second = PCA(1).fit([[6, 8], [9, 12]])
        >>> first.merge(second).mean_
        array([4.5, 6. ])
        """
        if not isinstance(other, FittedState):
            raise TypeError(f"Can only merge another pca_gpu.PCA, not a {type(other).__name__}.")
        # One lock at a time, or two models that merge each other would wait for ever.
        with other._lock:
            if not hasattr(other, "_batches"):
                return self
            theirs = other._state.continued(self._fit_options(other._schema))
            their_schema = other._schema
        with self._lock:
            if not hasattr(self, "_batches"):
                return self._adopt(theirs, their_schema)
            self._check_takes_rows()
            self._schema.check_mergeable(their_schema)
            return self._adopt(self._state.merge(theirs), self._schema.joined(their_schema))

    def all_reduce(self, group: Any = None) -> Self:
        """Merge the models of all the ranks of a `torch.distributed` group, in place. Every rank must call it.

        Parameters
        ----------
        group : ProcessGroup, optional
            By default, all the ranks. They need not have seen equally many rows, or any.

        Returns
        -------
        PCA
            This model, which now equals one `fit` of all their rows, with the same bits on every rank.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(50).partial_fit(activations).all_reduce()  # doctest: +SKIP
        """
        distributed = require("torch.distributed", "torch", "all_reduce")
        first, *others = distributed.get_process_group_ranks(group or distributed.group.WORLD)
        messages: list[Any] = [self]
        if distributed.get_rank() == first:
            messages = [pickle.dumps(self._merged_with_ranks(distributed, others, group))]
        else:
            distributed.send_object_list(messages, first, group)
        distributed.broadcast_object_list(messages, first, group)
        merged = pickle.loads(messages[0])  # the first rank too, so that all get the same bits
        if isinstance(merged, Exception):
            raise merged
        if hasattr(merged, "_batches"):
            self._adopt(merged._state, merged._schema)
            self._reduction = merged._reduction
        return self

    def _merged_with_ranks(self, distributed: Any, others: list[int], group: Any) -> Self | Exception:
        """The solved model of all the ranks. An error is returned, so that no rank is left waiting."""

        def received(rank: int) -> Any:
            messages = [None]
            distributed.recv_object_list(messages, rank, group)
            return messages[0]

        incoming = map(received, others)  # one at a time, in the order of the ranks
        reductions = [self._reduction]
        merged = copy(self)
        merged._reduction = uuid4().hex
        try:
            for model in incoming:
                if model._reduction and model._reduction in reductions:
                    raise ValueError(
                        "An earlier all_reduce gave these ranks the same rows, which would now count several times. "
                        "To look at the model midway, call copy.deepcopy(pca).all_reduce()."
                    )
                reductions.append(model._reduction)
                merged.merge(model)
            hasattr(merged, "components_")  # which solves, if there are enough rows
        except Exception as error:
            for _ in incoming:
                pass
            return error
        return merged
