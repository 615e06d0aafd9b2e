"""`freeze`: a copy of a model with the rows of its tables inside it, made of torch's own operators."""

import copy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from paramhub._client.table import Table
from paramhub.torch._collection import EmbeddingCollection, Inputs, arguments
from paramhub.torch._embedding import Embedding, EmbeddingBag, TableModule

_Model = TypeVar("_Model", bound=nn.Module)
_FAN_OUT = 16
_LARGEST_ID = 2**63 - 1


def freeze(model: _Model) -> _Model:
    """A copy of a connected or loaded model for inference, in `eval()` mode and with no need of paramhub's servers.

    Each table's stored rows are copied into buffers, and any other id gives zeros. `torch.export`, `torch.onnx.export`,
    `torch.jit.trace` and `torch.compile(fullgraph=True)` take the copy, and an exported file runs without paramhub.
    The rows are read in chunks, so for those of one round, freeze while no worker trains, or load a saved model first.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
    frozen = copy.deepcopy(model)
    stored: dict[Table, StoredRows] = {}
    for module in list(frozen.modules()):
        if isinstance(module, TableModule):
            if module.table not in stored:
                stored[module.table] = StoredRows(module.table).to(module._anchor)
            module.rows = stored[module.table]
            del module._anchor, module._connection
        module.__class__ = _frozen_class(type(module))  # In place, so that hooks and every reference to it stay.
    return frozen.eval().requires_grad_(False)


class StoredRows(nn.Module):
    """A table's rows in the order of their ids, and then a row of zeros for all other ids.

    ONNX has no `searchsorted`, so ids are found in a static B+ tree, with a few operators for each level. A node is a
    row of one level's matrix, and holds the largest id under each of its children. The leaves hold the ids themselves.
    """

    weight: torch.Tensor
    ids: torch.Tensor

    def __init__(self, table: Table) -> None:
        super().__init__()
        # The largest id comes last, so that every search ends within the tree. If it is stored too, that one is found.
        zeros = np.array([_LARGEST_ID]), np.zeros((1, table.dim), np.float32)
        ids, rows = map(np.concatenate, zip(*table.chunks(), zeros, strict=True))
        order = np.argsort(ids, kind="stable")
        self.register_buffer("weight", torch.from_numpy(rows[order]))
        self.register_buffer("ids", torch.from_numpy(ids[order]))
        self.levels: list[str] = []
        keys = self.ids
        while len(keys) > 1:
            nodes = nn.functional.pad(keys, (0, -len(keys) % _FAN_OUT), value=0)
            nodes[len(keys) :] = _LARGEST_ID  # `pad` would round this value to a float.
            self.levels.insert(0, f"level_{len(self.levels)}")
            self.register_buffer(self.levels[0], nodes.view(-1, _FAN_OUT))
            keys = nodes[_FAN_OUT - 1 :: _FAN_OUT].clone()

    def forward(self, ids: torch.Tensor, padding_id: int | None) -> torch.Tensor:
        """The rows of flat ids."""
        position = torch.zeros_like(ids)
        for level in self.levels:
            keys = getattr(self, level).index_select(0, position)
            position = position * _FAN_OUT + (keys < ids.unsqueeze(1)).long().sum(1)
        found = self.ids.index_select(0, position) == ids
        if padding_id is not None:
            found = found & (ids != padding_id)
        return self.weight.index_select(0, torch.where(found, position, self.ids.shape[0] - 1))


class FrozenEmbedding(nn.Module):
    rows: StoredRows
    dim: int
    padding_id: int | None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.rows(input.reshape(-1).long(), self.padding_id)
        return rows.view(*input.shape, self.dim)


class FrozenEmbeddingBag(nn.Module):
    """It pools with scatters, since `embedding_bag` becomes a loop over the bags in ONNX."""

    rows: StoredRows
    dim: int
    padding_id: int | None
    mode: str
    include_last_offset: bool

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        ids = input.reshape(-1).long()
        if offsets is None:
            count = input.shape[0]
            bags = torch.arange(count, device=ids.device).unsqueeze(1).expand(count, input.shape[1]).reshape(-1)
        else:
            count, starts = offsets.shape[0] - int(self.include_last_offset), offsets.long()
            bags = ids.new_zeros(ids.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts)).cumsum(0)[:-1] - 1
        if self.padding_id is not None:  # Padding goes into one more bag, which is cut off.
            bags = torch.where(ids == self.padding_id, count, bags)
        rows: torch.Tensor = self.rows(ids, None)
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
            # `TableModule` adds for the anchor is undone.
            plain = {name: getattr(nn.Module, name) for name in ("_apply", "extra_repr")}
            return type(kind.__name__, (kind, type(frozen.__name__, (frozen, live), plain)), {})
    return kind
