"""`Embedding` and `EmbeddingBag`: modules whose rows are a table on the servers."""

from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from paramhub import _limits
from paramhub._client.table import Table
from paramhub._rule import Rule
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import Merge
from paramhub.init import Normal, _Initialiser
from paramhub.torch._host import to_host

_DEFAULT_INIT = Normal(std=0.01)


class TableModule(nn.Module):
    """Looks rows up, and gathers their gradients.

    `_anchor` is an empty parameter that stands for the table. Its `grad` has one row for each of `_grad_ids`, so all
    that walks over parameters treats the table like any other: clipping, `GradScaler`, `zero_grad`, freezing, `to`.
    """

    def __init__(
        self,
        dim: int,
        rule: Rule,
        init: _Initialiser = _DEFAULT_INIT,
        padding_id: int | None = None,
        *,
        min_count: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rule, Rule):
            raise TypeError(
                f"rule must be a rule such as ph.rules.Adagrad(lr=0.05), not {rule!r:.60}; "
                f"{type(self).__name__}(dim, rule) takes no vocabulary size"
            )
        if not isinstance(init, _Initialiser):
            raise TypeError(f"init must be one of ph.init, such as ph.init.Normal(std=0.01), not {init!r:.80}")
        self.dim = _limits.whole("dim", dim, 1, _limits.DIM)
        self.padding_id = None if padding_id is None else _limits.whole("padding_id", padding_id, -(2**63))
        self._declaration: dict[str, Any] = {"rule": rule, "init": init, "min_count": min_count, "max_rows": max_rows}
        self._table: Table | None = None
        self._anchor = nn.Parameter(torch.empty(0, self.dim))
        self._grad_ids: Ids = np.empty(0, np.int64)

    def extra_repr(self) -> str:
        padding = "" if self.padding_id is None else f", padding_id={self.padding_id}"
        return f"dim={self.dim}, rule={self._declaration['rule']}{padding}"

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_table": None}  # a connection cannot be copied

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """The rows are saved by the cluster, and the anchor is no state."""

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: list[str], errors: Any
    ) -> None:
        unexpected += [key for key in state if key.startswith(prefix)]

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise TypeError(f"ids must be a tensor of integers, not {getattr(ids, 'dtype', type(ids).__name__)}")
        # A copy, as the caller may reuse the tensor before the backward pass.
        rows: torch.Tensor = _LookUp.apply(self._anchor, self, ids.numpy(force=True).astype(np.int64))  # type: ignore[no-untyped-call]
        adder: Any = rows.grad_fn and rows.grad_fn.next_functions[0][0]
        if adder and "ignores" not in adder.metadata:
            # A penalty on all parameters gives the anchor an empty gradient, which cannot be added to the rows'.
            adder.metadata["ignores"] = adder.register_prehook(lambda _: (None,))
        return rows

    def _pull(self, ids: Ids) -> Floats:
        if self._table is None:
            raise RuntimeError(
                f"this {type(self).__name__} has no table yet: give its model to DistributedOptimizer, "
                "or to paramhub.torch.load, before the first forward pass"
            )
        if self.padding_id is None:
            return self._table.pull(ids)
        rows, real = np.zeros((*ids.shape, self.dim), np.float32), ids != self.padding_id
        rows[real] = self._table.pull(ids[real])
        return rows

    def _accumulate(self, ids: Ids, grads: Floats) -> None:
        if self.padding_id is not None:
            real = ids != self.padding_id
            ids, grads = ids[real], grads[real]
        earlier = self._anchor.grad
        if earlier is not None and earlier.any():  # model.zero_grad(set_to_none=False) leaves zeros
            ids, grads = np.concatenate([self._grad_ids, ids]), np.concatenate([to_host(earlier), grads])
        merge = Merge(ids, 1, False)  # repeats are summed now, so that clipping sees the true norm
        total = np.empty((len(merge.distinct), self.dim), np.float32)
        merge.add_up(np.ascontiguousarray(grads).reshape(-1), total.reshape(-1), self.dim)
        self._grad_ids = merge.distinct
        self._set_grad(torch.from_numpy(total) if len(total) else None)

    def _set_grad(self, rows: torch.Tensor | None) -> None:
        if rows is None:
            self._anchor.grad = None
        else:
            self._anchor.grad = grad = torch.empty_like(self._anchor)
            grad.data = rows.to(grad.device)  # assigning to .grad would insist on the anchor's shape

    def _push(self) -> None:
        if self._table is not None and self._anchor.grad is not None and len(self._anchor.grad):
            self._table.push(self._grad_ids, to_host(self._anchor.grad))


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, module: TableModule, ids: Ids) -> torch.Tensor:
        ctx.module, ctx.ids = module, ids
        return torch.from_numpy(module._pull(ids)).to(anchor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None, None]:
        ctx.module._accumulate(ctx.ids.reshape(-1), to_host(grad).reshape(-1, ctx.module.dim))
        return None, None, None


class Embedding(TableModule):
    """`torch.nn.Embedding` with no vocabulary size: any int64 id has a row of `dim` values, in a table on the servers.

    The table is named by the module's path in the model, and `DistributedOptimizer` or `load` connects it. `rule`
    updates the rows, whatever the optimiser is. An id that was never trained gives its row of `init`, and looking it
    up stores nothing. `padding_id` gives zeros and gets no gradient. `min_count` and `max_rows` are those of
    `worker.table`.

    Gradients add up over backward passes, are pushed in the optimiser's `step` and forgotten in `zero_grad`. The rows
    are not in `state_dict`; `parameters()` has one empty stand-in, through which their gradients are clipped.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows of ids of any shape, in the shape `input.shape + (dim,)`."""
        return self._look_up(input)


class EmbeddingBag(TableModule):
    """`torch.nn.EmbeddingBag` with no vocabulary size: the "sum", "mean" or "max" of the rows of each bag of ids.

    `padding_id` is left out of a bag, and an empty bag gives zeros. With `include_last_offset`, `offsets` ends with
    the number of ids. All else is as in `Embedding`.
    """

    def __init__(
        self,
        dim: int,
        rule: Rule,
        init: _Initialiser = _DEFAULT_INIT,
        padding_id: int | None = None,
        mode: Literal["sum", "mean", "max"] = "sum",
        *,
        include_last_offset: bool = False,
        min_count: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        super().__init__(dim, rule, init, padding_id, min_count=min_count, max_rows=max_rows)
        self.mode = _limits.one_of("mode", mode, "sum", "mean", "max")
        self.include_last_offset = include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """One row for each bag: a row of a 2-D `input`, or the ids of a 1-D one from each of `offsets` on."""
        rows = self._look_up(input).reshape(-1, self.dim)
        positions, padding = torch.arange(len(rows), device=rows.device).view(input.shape), None
        if self.padding_id is not None:  # torch knows padding by its position, so all of it gets the same one
            padding = len(rows)
            positions = positions.masked_fill((input.long() == self.padding_id).to(rows.device), padding)
            rows = nn.functional.pad(rows, (0, 0, 0, 1))
        return nn.functional.embedding_bag(
            positions,
            rows,
            offsets if offsets is None else offsets.to(rows.device),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
