"""`load`: a saved or live model into a torch module."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import paramhub as ph
from paramhub._client.adapter import round_of
from paramhub._core.spec import EXACT
from paramhub.torch._buffers import put, read_exact
from paramhub.torch._contents import ModelContents
from paramhub.torch._host import fits_float32, pull_into

Source = str | os.PathLike[str] | Mapping[str, Any]
_PIECE = 1 << 24  # values that are read from a table at a time


def load(model: nn.Module, source: Source) -> None:
    """Fills a model for inference. Dense weights are copied, and the tables go on reading from the source.

    Once a live source has moved on to another round, a look-up raises `RuntimeError` rather than mix two rounds.
    A model that was trained after `convert` also loads without it: each `nn.Embedding` gets a copy of its table's rows.

    Args:
        model: The module to fill. Parameters of the source that it lacks are ignored.
        source: The path of a saved model, or a mapping from `ph.load`, `ph.attach` or `follower.read()`.

    Raises:
        KeyError: The source lacks a part of the model. The model is then unchanged.
        ValueError: A part has another shape in the source. The model is then unchanged.
    """
    stored = source if isinstance(source, Mapping) else ph.load(source, state=False)
    contents, targets, found = matched(model, stored)
    rounds = {name: round_of(found[name]) for name in contents.tables}
    dense = [name for name in targets if isinstance(found[name], ph.Tensor)]
    pull_into([found[name] for name in dense], [targets[name] for name in dense])
    for name in targets.keys() - dense:
        for ids in _row_numbers(matrix := targets[name].detach()):
            matrix[ids[0] : ids[-1] + 1] = torch.from_numpy(found[name].pull(ids))
    for name in set(stored) & {name + EXACT for name in contents.buffers}:
        put(contents.attributes[name.removesuffix(EXACT)], read_exact(stored[name]))
    for name, table in contents.tables.items():
        table.rows.load(found[name], rounds[name])


def matched(model: nn.Module, stored: Mapping[str, Any]) -> tuple[ModelContents, dict[str, Tensor], dict[str, Any]]:
    """Raises unless the source fits the model. Returns its parts, the tensors to fill, and the source's handles."""
    contents = ModelContents(model, names := set(stored))
    tables, exact = contents.tables, [name for name in contents.buffers if name + EXACT in names]
    buffers = {name: each for name, each in contents.buffers.items() if name in names or fits_float32(each)}
    targets = {
        name: each for name, each in (contents.parameters | buffers).items() if name not in tables and name not in exact
    }
    converted = {name: table for name, table in contents.table_names.items() if name not in names and table in names}
    found = {name: stored[converted.get(name, name)] for name in [*targets, *tables]}
    for name, each in found.items():
        if not isinstance(each, ph.Table | ph.Tensor):
            raise TypeError(
                f"{name!r} is a {type(each).__name__}, not a table or tensor of paramhub; "
                "for a state_dict, use model.load_state_dict"
            )
    for name, target in targets.items():
        if name in converted and isinstance(found[name], ph.Table) and found[name].dim == target.shape[1]:
            if not all(found[name].contains(ids).all() for ids in _row_numbers(target)):
                raise ValueError(
                    f"{name!r} has {len(target):,} rows, but the table {converted[name]!r} does not store them all; "
                    "call paramhub.torch.convert on the model first"
                )
        elif not isinstance(found[name], ph.Tensor) or found[name].shape != target.shape:
            raise ValueError(f"the model has a tensor of shape {tuple(target.shape)}, but {found[name]} was saved")
    for name, table in tables.items():
        if not isinstance(found[name], ph.Table) or found[name].dim != table.rows.dim:
            raise ValueError(f"the model has a table of dim {table.rows.dim}, but {found[name]} was saved")
    return contents, targets, found


def _row_numbers(matrix: Tensor) -> Iterator[np.ndarray]:
    step = max(_PIECE // matrix.shape[1], 1)
    return (np.arange(start, min(start + step, len(matrix))) for start in range(0, len(matrix), step))
