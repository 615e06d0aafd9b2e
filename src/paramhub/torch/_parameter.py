"""`TableParameter`: a table as one of a model's parameters."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from paramhub.torch._row_tensor import RowTensor, sparse_rows_of
from paramhub.torch._rows import TableRows
from paramhub.torch._sparse_rows import NO_IDS, SparseRows, add_up
from paramhub.torch._stand_in import StandIn, replace_in

_CONSTANTS = frozenset({"zeros_like", "ones_like", "full_like", "empty_like"})
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "double", "half", "bfloat16"})


class Gradient:
    """A table's gradient on its way through autograd.

    Autograd carries an empty `token` to the parameter, while the rows wait here. So they count exactly when the token
    does: `backward` adds them to `total`, `torch.autograd.grad` returns them, and a pass for other inputs drops them.
    """

    def __init__(self, token: torch.Tensor) -> None:
        self.token = token
        self.total: SparseRows | None = None
        self.hooks: OrderedDict[int, Callable[[torch.Tensor], torch.Tensor | None]] = OrderedDict()
        self._waiting: dict[int, list[SparseRows]] = {}  # by backward pass, as checkpointing nests them
        self._arrived: SparseRows | None = None
        self._depends_on: dict[int, list[torch.Tensor]] = {}

    def send(self, rows: SparseRows, grad: torch.Tensor) -> torch.Tensor:
        """Notes rows that a node of the graph has computed from `grad`, and returns what it gives to autograd."""
        self._waiting.setdefault(task := torch._C._current_graph_task_id(), []).append(rows)
        if torch.is_grad_enabled() and grad.requires_grad:
            self._depends_on.setdefault(task, []).append(grad)
        return self.token

    def clear(self) -> None:
        self.total, self._arrived, self._waiting, self._depends_on = None, None, {}, {}

    def arrive(self, _: torch.Tensor | None) -> None:
        """Autograd calls this when all tokens of a pass have reached the parameter."""
        if not (parts := self._waiting.pop(task := torch._C._current_graph_task_id(), None)):
            self._arrived = None
            return
        rows = add_up(parts)
        if self._depends_on and (sources := self._depends_on.pop(task, None)):
            rows = rows.with_rows(rows.ids, only_once_differentiable(rows.rows, *sources))
        for hook in self.hooks.values():
            if (changed := hook(RowTensor.of(rows))) is not None:
                rows = sparse_rows_of(changed, rows)
        self._arrived = rows

    def take_arrived(self) -> SparseRows | None:
        rows, self._arrived = self._arrived, None
        return rows

    def accumulate(self, _: torch.Tensor) -> None:
        if rows := self.take_arrived():
            self.total = add_up([self.total, rows]) if self.total else rows


class TableParameter(StandIn, nn.Parameter):
    """The `weight` of an `Embedding` or `EmbeddingBag`. Modules that have the same one share a table.

    Optimisers, clipping, hooks and `requires_grad_` treat it like any parameter. A table that came from a matrix also
    acts as that matrix, at the cost of reading all its rows. Any other table refuses, since it has no last row.
    """

    rows: TableRows
    gradient: Gradient

    @classmethod
    def of(cls, rows: TableRows, requires_grad: bool = True) -> "TableParameter":
        with torch.inference_mode(False):
            return cls.in_place_of(nn.Parameter(torch.empty_like(rows.like), requires_grad), rows)

    @classmethod
    def in_place_of(cls, parameter: nn.Parameter, rows: TableRows) -> "TableParameter":
        """Turns a parameter into that of a table, so that ties to it and optimisers that hold it stay valid."""
        requires_grad, parameter.grad = parameter.requires_grad, None
        parameter.data = parameter.new_empty(0, rows.dim)
        gradient = Gradient(torch.empty_like(parameter))
        gradient.hooks.update(parameter._backward_hooks or {})
        (parameter._backward_hooks or {}).clear()
        parameter.requires_grad_()
        parameter.register_hook(gradient.arrive)  # type: ignore[no-untyped-call]
        parameter.register_post_accumulate_grad_hook(gradient.accumulate)  # type: ignore[no-untyped-call]
        parameter.requires_grad_(requires_grad)
        parameter.__class__ = cls
        table = cast(TableParameter, parameter)
        table.rows, table.gradient = rows, gradient
        return table

    @property
    def grad(self) -> torch.Tensor | None:
        total = self.gradient.total
        return None if total is None else RowTensor.of(total)

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        if grad is None:
            self.gradient.clear()
        else:
            self.gradient.total = sparse_rows_of(grad, self.no_gradient())

    @grad.deleter
    def grad(self) -> None:
        self.gradient.clear()

    def no_gradient(self) -> SparseRows:
        return SparseRows(self.rows.like, self.rows.vocabulary)

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        handle = RemovableHandle(self.gradient.hooks)
        self.gradient.hooks[handle.id] = hook
        return handle

    def move(self, like: torch.Tensor) -> None:
        """Gives the outputs and the gradient the type and the device of an empty tensor. The rows stay as they are."""
        with torch.inference_mode(False):
            self.rows.like = like = like.new_empty(0, self.rows.dim)
        if total := self.gradient.total:
            total.set(total.ids, total.rows.to(like), total.rest.to(like))
        if torch._has_compatible_shallow_copy_type(self.gradient.token, like):  # DDP wants all on one device.
            with torch._C.DisableTorchFunctionSubclass():
                torch.Tensor.grad.__set__(self, None)  # type: ignore[union-attr]
                self.data = self.gradient.token = torch.empty_like(like)

    def _like(self) -> torch.Tensor:
        return self.rows.like

    def _vocabulary(self) -> int | None:
        return self.rows.vocabulary

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of a table of dim {self.rows.dim}, requires_grad={self.requires_grad}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableParameter":
        return memo.setdefault(id(self), TableParameter.of(copy.deepcopy(self.rows, memo), self.requires_grad))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TableParameter.of, (self.rows, self.requires_grad)

    @classmethod
    def _call(cls, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.autograd.grad:
            return _grad(*args, **kwargs)
        if function in (torch.autograd.backward, torch.Tensor.backward):
            return function(*args, **replace_in(kwargs, TableParameter, _edge_of))
        if isinstance(table := args[0] if args else None, TableParameter):
            like = table.rows.like
            if name in _CONSTANTS:  # An optimiser's state starts so, and must not take the memory of all rows.
                rest = function(like.new_empty(1, table.rows.dim), *args[1:], **kwargs)
                return RowTensor.of(table.no_gradient().set(NO_IDS, rest[:0], rest))
            if name in ("view_as", "expand_as") and args[1] is table:  # The idiom that finds its node in autograd.
                return table._whole(name, differentiable=True)
            if name in _CONVERSIONS and function(like, *args[1:], **kwargs) is like:
                return table
            if function.__name__ == "__set__" and table.rows.vocabulary is not None:
                return table._set_data(args[1])
            if name in ("detach", "data") and function.__name__ != "__set__" and table.rows.vocabulary is None:
                return TableParameter.of(table.rows, requires_grad=False)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place and isinstance(table, TableParameter) and table.requires_grad and torch.is_grad_enabled():
            turns_grad_off = getattr(function, "__module__", "") == "torch.nn.init"
            if not turns_grad_off and table.rows.vocabulary is not None:
                raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")

        def whole(each: TableParameter) -> torch.Tensor:
            return each._whole(name, differentiable=not in_place or each is not table)

        result = function(*replace_in(args, TableParameter, whole), **replace_in(kwargs, TableParameter, whole))
        return table if in_place and isinstance(table, TableParameter) and result is not None else result

    def _set_data(self, values: torch.Tensor) -> None:
        if values is self:
            return
        if values.shape != self.shape:
            raise RuntimeError(f"a table of shape {tuple(self.shape)} cannot take data of shape {tuple(values.shape)}")
        self.move(values)
        self.rows.matrix().copy_(values.detach())

    def _whole(self, name: str, differentiable: bool) -> torch.Tensor:
        if self.rows.vocabulary is None:
            raise RuntimeError(
                f"`{name}` needs all values of a table's weight, but the table has a row for any id, so it is no "
                "matrix. Call the module to get rows, for a penalty too; use `init=`, `module.table` or "
                "`load_state_dict` to read or write them; or leave the tables' parameters out. A table from `convert` "
                "or `from_pretrained` does act as its matrix"
            )
        if differentiable and self.requires_grad and torch.is_grad_enabled():
            return cast(torch.Tensor, _ReadAll.apply(self))  # type: ignore[no-untyped-call]
        return self.rows.matrix()


def _edge_of(table: TableParameter) -> GradientEdge:
    with torch._C.DisableTorchFunctionSubclass():
        return get_gradient_edge(table)


def _grad(outputs: Any, inputs: tuple[Any, ...], materialize_grads: bool, **options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`, with each table's gradient in the place of its token."""
    results = list(torch.autograd.grad(outputs, replace_in(inputs, TableParameter, _edge_of), **options))
    arrived = {each: each.gradient.take_arrived() for each in set(inputs) if isinstance(each, TableParameter)}
    for number, each in enumerate(inputs):
        if isinstance(each, TableParameter):
            results[number] = RowTensor.of(rows) if (rows := arrived[each]) and results[number] is not None else None
        if results[number] is None and materialize_grads:
            results[number] = torch.zeros_like(each)
    return tuple(results)


class _ReadAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: TableParameter) -> torch.Tensor:
        ctx.table = table
        return table.rows.matrix().detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        table: TableParameter = ctx.table
        dense = grad.detach().to_dense().clone(memory_format=torch.contiguous_format)
        return table.gradient.send(table.no_gradient().set(np.arange(len(dense)), dense), grad)


class _OnlyOnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise RuntimeError(
            "a gradient that came through a table cannot be differentiated again; take the gradient with respect to "
            "the module's output instead, as in `torch.autograd.grad(loss, rows, create_graph=True)`"
        )


def only_once_differentiable(values: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
    """`values`, which were computed from `sources` outside autograd. Differentiating them is an error, not zero."""
    return cast(torch.Tensor, _OnlyOnceDifferentiable.apply(values, *sources))  # type: ignore[no-untyped-call]
