"""`load`: a saved model into a torch module."""

import os

from torch import nn

from paramhub._client import saved
from paramhub._client.table import Table
from paramhub._client.tensor import Tensor
from paramhub.torch._host import fits_float32, pull_into
from paramhub.torch._parts import Parts


def load(model: nn.Module, path: "str | os.PathLike[str]") -> None:
    """Fills a model from one that `cluster.save` or a checkpoint wrote, for inference with no cluster.

    Parameters and buffers get the saved values, and each `Embedding` and `EmbeddingBag` reads its saved table, in this
    process. A part of the model that was not saved is a `KeyError`, and one of another shape a `ValueError`; then the
    model is unchanged. Saved parameters that the model lacks are ignored.
    """
    parts, stored = Parts(model), saved.load(path)
    buffers = {name: place.get() for name, place in parts.buffers.items()}
    targets = parts.parameters | {name: each for name, each in buffers.items() if name in stored or fits_float32(each)}
    for name, target in targets.items():
        if not isinstance(stored[name], Tensor) or stored[name].shape != target.shape:
            raise ValueError(f"the model has a tensor of shape {tuple(target.shape)}, but {stored[name]} was saved")
    for name, module in parts.tables.items():
        if not isinstance(stored[name], Table) or stored[name].dim != module.dim:
            raise ValueError(f"the model has a table of dim {module.dim}, but {stored[name]} was saved")
    pull_into([stored[name] for name in targets], list(targets.values()))
    for name, module in parts.tables.items():
        module._table = stored[name]
