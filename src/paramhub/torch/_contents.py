"""What a model consists of, by the names that the servers know it under."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from paramhub.torch._connection import TableConnection
from paramhub.torch._embedding import StateWithTables, TableModule


class Attribute(NamedTuple):
    """Where a module keeps a tensor. Moving or loading a model may put a new tensor there."""

    module: nn.Module
    name: str

    def get(self) -> torch.Tensor | None:
        parameter = self.module._parameters.get(self.name)
        return self.module._buffers.get(self.name) if parameter is None else parameter


class ModelContents:
    """Each is named by its first key in `state_dict`, so tied ones are one. Buffers that it omits are left out.

    Version 0.1 used the path through any wrapper, such as that of activation checkpointing. Where `exists` says that
    the path is in use, it stays the name.
    """

    def __init__(self, model: nn.Module, exists: Callable[[str], object]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        self.attributes: dict[str, Attribute] = {}
        keys = _keys_in_state_dict(model)

        def name_of(part: object, path: str) -> str:
            key, path = _without_compile(keys.get(id(part), path)), _without_compile(path)
            return path if key == path or exists(path) else key

        seen: set[torch.Tensor] = set()
        tables: dict[TableConnection, str] = {}
        for path, module in model.named_modules():
            if isinstance(module, TableModule):
                seen.add(module._anchor)
                if not (module._borrows and module._connection in tables):
                    tables[module._connection] = name_of(module, path) or "embedding"
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for attribute, values in own:
                if values in seen or attribute in module._non_persistent_buffers_set:
                    continue
                seen.add(values)
                name = name_of(values, f"{path}.{attribute}" if path else attribute)
                _require_values(name, values)
                trainable = isinstance(values, nn.Parameter) and values.is_floating_point()
                (self.parameters if trainable else self.buffers)[name] = values
                self.attributes[name] = Attribute(module, attribute)
        self.tables = {name: connection for connection, name in tables.items()}


def _keys_in_state_dict(model: nn.Module) -> dict[int, str]:
    """The first key of each tensor, and the prefix of each table module, by `id`."""
    state = StateWithTables()
    nn.Module.state_dict(model, destination=state, keep_vars=True)
    keys: dict[int, str] = {}
    for key, value in reversed(state.items()):
        if isinstance(value, torch.Tensor) and value in state.modules:
            keys[id(state.modules[value])] = key.rpartition(".")[0]
        else:
            keys[id(value)] = key
    return keys


def _without_compile(path: str) -> str:
    """A compiled model has the names of the model itself."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def _require_values(name: str, values: torch.Tensor) -> None:
    if nn.parameter.is_lazy(values):
        raise ValueError(f"{name!r} has no shape yet; run one forward pass through its lazy module first")
    if values.is_meta:
        raise ValueError(f"{name!r} is on the meta device, so it has no values; move the model with to_empty first")
    if isinstance(values, nn.Parameter) and (values.is_complex() or values.layout != torch.strided):
        raise TypeError(f"{name!r} is {values.dtype}, {values.layout}; servers hold dense tensors of real numbers")
