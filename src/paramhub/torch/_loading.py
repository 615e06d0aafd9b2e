"""`load`: a saved or live model into a torch module."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

import paramhub as ph
from paramhub.torch._contents import ModelContents
from paramhub.torch._host import fits_float32, pull_into

Source = str | os.PathLike[str] | Mapping[str, Any]


def load(model: nn.Module, source: Source | None = None, *, path: Source | None = None) -> None:
    """Fills a model for inference, from the path of a saved model or from a mapping of names to tables and tensors.

    `ph.load`, `ph.attach` and `follower.read()` give such mappings. Parameters and buffers get copies of the values,
    and each `Embedding` and `EmbeddingBag` goes on reading its table there. A part of the model that the source lacks
    is a `KeyError`, and one of another shape a `ValueError`; then the model is unchanged. What the model lacks is
    ignored. `path` is another name for `source`.
    """
    source = path if source is None else source
    if source is None:
        raise TypeError("load needs a source: the path of a saved model, or a mapping such as ph.load gives")
    stored = source if isinstance(source, Mapping) else ph.load(source)
    contents = ModelContents(model, stored.__contains__)
    buffers = {name: each for name, each in contents.buffers.items() if name in stored or fits_float32(each)}
    targets = contents.parameters | buffers
    found = {name: stored[name] for name in [*targets, *contents.tables]}
    for name, each in found.items():
        if not isinstance(each, ph.Table | ph.Tensor):
            raise TypeError(
                f"{name!r} is a {type(each).__name__}, not a table or tensor of paramhub; "
                "for a state_dict, use model.load_state_dict"
            )
    for name, target in targets.items():
        if not isinstance(found[name], ph.Tensor) or found[name].shape != target.shape:
            raise ValueError(f"the model has a tensor of shape {tuple(target.shape)}, but {found[name]} was saved")
    for name, connection in contents.tables.items():
        if not isinstance(found[name], ph.Table) or found[name].dim != connection.anchor.shape[1]:
            raise ValueError(f"the model has a table of dim {connection.anchor.shape[1]}, but {found[name]} was saved")
    pull_into([found[name] for name in targets], list(targets.values()))
    for name, connection in contents.tables.items():
        connection.table = found[name]
