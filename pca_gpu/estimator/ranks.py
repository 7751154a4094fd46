"""Merging the models of the ranks of a `torch.distributed` group."""

import copy
import pickle
from typing import Any, Self
from uuid import uuid4

from pca_gpu._util.extras import require
from pca_gpu.estimator.fitted import FittedState


class RankMethods(FittedState):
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
        messages: list[Any] = [(self._reduction, self)]
        if distributed.get_rank() == first:
            messages = [pickle.dumps(self._merged_with_ranks(distributed, others, group))]
        else:
            distributed.send_object_list(messages, first, group)
        distributed.broadcast_object_list(messages, first, group)
        reduction, merged = pickle.loads(messages[0])  # the first rank too, so that all get the same bits
        if isinstance(merged, Exception):
            raise merged
        if hasattr(merged, "_batches"):
            self._adopt(merged._state, merged._schema)
            self._reduction = reduction
        return self

    def _merged_with_ranks(self, distributed: Any, others: list[int], group: Any) -> tuple[str, Any]:
        """A name for this reduction, and the solved model or the error, so that no rank is left waiting."""

        def received(rank: int) -> Any:
            messages = [None]
            distributed.recv_object_list(messages, rank, group)
            return messages[0]

        incoming = map(received, others)  # one at a time, in the order of the ranks
        reductions = [self._reduction]
        try:
            merged: Any = copy.copy(self)
            for reduction, model in incoming:
                if reduction and reduction in reductions:
                    raise ValueError(
                        "An earlier all_reduce gave these ranks the same rows, which would now count several times. "
                        "To look at the model midway, call copy.deepcopy(pca).all_reduce()."
                    )
                reductions.append(reduction)
                merged.merge(model)
            hasattr(merged, "components_")  # which solves, if there are enough rows
        except Exception as error:
            merged = error
            for _ in incoming:
                pass
        return uuid4().hex, merged
