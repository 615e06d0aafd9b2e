"""`freeze`: a copy of a model with the rows of its tables inside it, made of torch's own operators."""

import copy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from paramhub.torch._collection import EmbeddingCollection, Inputs, arguments
from paramhub.torch._embedding import Embedding, EmbeddingBag, TableModule
from paramhub.torch._initial_rows import InitialRows
from paramhub.torch._parameter import TableParameter
from paramhub.torch._rows import TableRows

_Model = TypeVar("_Model", bound=nn.Module)
_FAN_OUT = 16
_LARGEST_ID = 2**63 - 1
_OF_THE_PARAMETER = ("_apply", "extra_repr", "_save_to_state_dict", "_load_from_state_dict")


def freeze(model: _Model, *, dtype: torch.dtype | None = None) -> _Model:
    """Makes a copy of a model in plain torch, with the rows inside it, for inference and export.

    The copy scores every id as `model.eval()` does, also one that was never trained. `torch.export`,
    `torch.onnx.export`, `torch.jit.trace` and `torch.compile(fullgraph=True)` take it, and an exported file runs
    without paramhub.

    Args:
        model: A connected or loaded model. For the rows of one round, freeze while no worker trains, or load a saved
            model.
        dtype: Holds the rows as `torch.bfloat16`, or as `torch.int8` with a scale for each. The outputs keep their
            type.

    Returns:
        The copy, in `eval()` mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
    if dtype not in (None, torch.bfloat16, torch.int8):
        raise ValueError(f"dtype must be torch.bfloat16 or torch.int8, not {dtype!r:.80}")
    tables = {each: StoredRows(each.rows, dtype) for each in model.parameters() if isinstance(each, TableParameter)}
    # A module that is tied to a table, such as an output layer, gets that table's matrix.
    tied = {
        each for module in model.modules() if not isinstance(module, TableModule) for each in module.parameters(False)
    }
    copies = {id(each): nn.Parameter(each.detach().clone()) if each in tied else each for each in tables}
    frozen = copy.deepcopy(model, copies)
    for module in list(frozen.modules()):
        if isinstance(module, TableModule):
            weight = module._parameters.pop("weight")
            module.rows = tables[next(each for each in tables if copies[id(each)] is weight)]
            if module.rows.vocabulary is not None and isinstance(module, Embedding):
                module.padding_id = None  # Its padding gives its row.
        module.__class__ = _frozen_class(type(module))  # In place, so that hooks and every reference to it stay.
    return frozen.eval().requires_grad_(False)


class StoredRows(nn.Module):
    """A table's rows in the order of their ids, and then a row of zeros.

    ONNX has no `searchsorted`, so ids are found in a static B+ tree, with a few operators for each level. A node is a
    row of one level's matrix, and holds the largest id under each of its children. The leaves hold the ids themselves.
    """

    weight: torch.Tensor
    scales: torch.Tensor  # of int8 rows
    ids: torch.Tensor
    vocabulary: int | None = None
    dtype: torch.dtype | None = None  # of `weight`, if it is narrower than the outputs

    def __init__(self, table: TableRows, dtype: torch.dtype | None) -> None:
        super().__init__()
        ids, rows, _ = table.copy()
        # The largest id comes last, so that every search ends within the tree. If it is stored too, that one is found.
        rows = torch.cat([rows, rows.new_zeros(1, table.dim)])
        self.register_buffer("weight", rows if dtype is None else None)
        self.register_buffer("ids", torch.from_numpy(np.append(ids, _LARGEST_ID)))
        self.initial = InitialRows(table.initial_spec())
        self.vocabulary = table.vocabulary
        self.levels: list[str] = []
        keys = self.ids
        while len(keys) > 1:
            nodes = nn.functional.pad(keys, (0, -len(keys) % _FAN_OUT), value=0)
            nodes[len(keys) :] = _LARGEST_ID  # `pad` would round this value to a float.
            self.levels.insert(0, f"level_{len(self.levels)}")
            self.register_buffer(self.levels[0], nodes.view(-1, _FAN_OUT))
            keys = nodes[_FAN_OUT - 1 :: _FAN_OUT].clone()
        self.to(table.like)
        if dtype is torch.int8:
            rows = rows.float()
            scales = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)) / 127
            self.register_buffer("scales", scales.to(table.like.device))
            rows.div_(torch.where(scales > 0, scales, 1)).round_()
        if dtype is not None:
            self.weight, self.dtype = rows.to(table.like.device, dtype), dtype

    def forward(self, ids: torch.Tensor, padding_id: int | None, zeros: bool) -> torch.Tensor:
        """The rows of flat ids. With `zeros`, an id that is not stored gives zeros, and else its initial row."""
        position, last = torch.zeros_like(ids), self.ids.shape[0] - 1
        for level in self.levels:
            keys = getattr(self, level).index_select(0, position)
            position = position * _FAN_OUT + (keys < ids.unsqueeze(1)).long().sum(1)
        found = (self.ids.index_select(0, position) == ids) & (position != last)
        rows = self.weight.index_select(0, position := torch.where(found, position, last))
        if self.dtype is torch.int8:
            rows = rows.to(self.scales.dtype) * self.scales.index_select(0, position)
        if self.dtype is not None:
            rows = rows.to(self.initial.knots.dtype)
        if not zeros and "initial" in self._modules:  # What an earlier release froze and pickled has no initial rows.
            rows = torch.where(found.unsqueeze(1), rows, self.initial(ids))
        return rows if padding_id is None else rows.masked_fill((ids == padding_id).unsqueeze(1), 0)

    def matrix(self) -> torch.Tensor:
        """The matrix that the table came from."""
        if self.vocabulary is None:
            raise AttributeError("this table has a row for any id, so it has no weight matrix")
        return self.forward(torch.arange(self.vocabulary, device=self.ids.device), None, False)


class _Frozen(nn.Module):
    rows: StoredRows
    dim: int
    padding_id: int | None
    missing = "zeros"

    @property
    def weight(self) -> torch.Tensor:
        return self.rows.matrix()

    def _tensor(self, values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            return values
        kind = self.rows.initial.knots.dtype if values.dtype.kind == "f" else None
        return torch.tensor(values, dtype=kind, device=self.rows.ids.device)


class FrozenEmbedding(_Frozen):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input = self._tensor(input)
        rows: torch.Tensor = self.rows(input.reshape(-1).long(), self.padding_id, self.missing == "zeros")
        return rows.view(*input.shape, self.dim)


class FrozenEmbeddingBag(_Frozen):
    """It pools with scatters, since `embedding_bag` becomes a loop over the bags in ONNX."""

    mode: str
    include_last_offset: bool

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        input, offsets, per_sample_weights = map(self._tensor, (input, offsets, per_sample_weights))
        ids = input.reshape(-1).long()
        if offsets is None:
            count = input.shape[0]
            bags = torch.arange(count, device=ids.device).unsqueeze(1).expand(count, input.shape[1]).reshape(-1)
        else:
            count, starts = offsets.shape[0] - int(self.include_last_offset), offsets.long()
            bags = ids.new_zeros(ids.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts)).cumsum(0)[:-1] - 1
        if self.padding_id is not None:  # Padding goes into one more bag, which is cut off.
            bags = torch.where(ids == self.padding_id, count, bags)
        rows: torch.Tensor = self.rows(ids, None, self.missing == "zeros")
        if per_sample_weights is not None:
            rows = rows * per_sample_weights.reshape(-1, 1)
        pooled, targets = rows.new_zeros(count + 1, self.dim), bags.unsqueeze(1).expand_as(rows)
        sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags)).unsqueeze(1)
        if self.mode == "max":
            largest = (pooled - torch.inf).scatter_reduce(0, targets, rows, "amax")
            return torch.where(sizes > 0, largest, pooled)[:-1]
        pooled = pooled.scatter_add(0, targets, rows)
        return (pooled / sizes.clamp(min=1) if self.mode == "mean" else pooled)[:-1]


class FrozenCollection(nn.ModuleDict):
    def forward(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        return {key: self[key](*arguments(value)) for key, value in inputs.items()}


_FROZEN = {Embedding: FrozenEmbedding, EmbeddingBag: FrozenEmbeddingBag, EmbeddingCollection: FrozenCollection}


def _frozen_class(kind: type[nn.Module]) -> Any:
    for live, frozen in _FROZEN.items():
        if kind is live:
            return frozen
        if issubclass(kind, live):
            # A user's subclass keeps its methods, and its `super().forward` finds the frozen one first. What
            # `TableModule` adds for its parameter is undone.
            plain = {name: getattr(nn.Module, name) for name in _OF_THE_PARAMETER}
            plain |= dict.fromkeys(("table", "ids", "_parameter"))
            return type(kind.__name__, (kind, type(frozen.__name__, (frozen, live), plain)), {})
    return kind
