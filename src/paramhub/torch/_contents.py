"""What a model consists of, by the names that the servers know it under."""

import itertools
import re
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import nn

from paramhub.torch._embedding import StateWithTables, TableModule
from paramhub.torch._parameter import TableParameter

# Pruning and parametrising give a parameter these keys, though it stays the same tensor.
_REPARAMETRISED = re.compile(r"parametrizations\.(\w+)\.original$|(\w+)_orig$")


class Attribute(NamedTuple):
    """Where a module keeps a tensor. Moving or loading a model may put a new tensor there."""

    module: nn.Module
    name: str

    def get(self) -> torch.Tensor | None:
        parameter = self.module._parameters.get(self.name)
        return self.module._buffers.get(self.name) if parameter is None else parameter


class ModelContents:
    """Each is named by its first key in `state_dict`, so tied ones are one. Buffers that it omits are left out.

    A tensor keeps an earlier name that is among `stored`: the one from before it was pruned or parametrised, or its
    path through a wrapper such as that of activation checkpointing, which the first release used.
    """

    def __init__(self, model: nn.Module, stored: Container[str]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
        self.parameters: dict[str, torch.Tensor] = {}  # with those of the tables
        self.buffers: dict[str, torch.Tensor] = {}
        self.attributes: dict[str, Attribute] = {}
        state = StateWithTables()
        nn.Module.state_dict(model, destination=state, keep_vars=True)
        keys, prefixes = {id(value): key for key, value in reversed(state.items())}, state.prefixes

        def name_of(key: str, path: str) -> str:
            key, path = _without_compile(key), _without_compile(path)
            earlier = (path, key, _REPARAMETRISED.sub(r"\1\2", key))
            return next((name for name in earlier if name in stored), key)

        seen: set[torch.Tensor] = set()
        modules = sorted(model.named_modules(), key=lambda named: getattr(named[1], "_borrows", False) is True)
        for path, module in modules:
            if isinstance(module, TableModule) and (table := module._parameter) not in seen:
                seen.add(table)
                name = name_of(prefixes.get(id(module), path), path) or "embedding"
                self.parameters[name], self.attributes[name] = table, Attribute(module, "weight")
        for path, module in modules:
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for attribute, values in own:
                if values in seen or attribute in module._non_persistent_buffers_set:
                    continue
                seen.add(values)
                name = name_of(keys.get(id(values), full := f"{path}.{attribute}" if path else attribute), full)
                _require_values(name, values)
                trainable = isinstance(values, nn.Parameter) and values.is_floating_point()
                (self.parameters if trainable else self.buffers)[name] = values
                self.attributes[name] = Attribute(module, attribute)
        paths = {
            id(module._parameters.get("weight")): _without_compile(path) or "embedding"
            for path, module in reversed(modules)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        }
        # For the weight of each of torch's own embeddings: the name that its table would have after `convert`.
        self.table_names = {name: paths[id(each)] for name, each in self.parameters.items() if id(each) in paths}

    @property
    def tables(self) -> dict[str, TableParameter]:
        return {name: each for name, each in self.parameters.items() if isinstance(each, TableParameter)}


class Structure:
    """Tells cheaply whether a model has gained, lost or replaced a module or a parameter, or gained a buffer."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._containers = [each for module in modules for each in (module._modules, module._parameters)]
        self._buffers = [module._buffers for module in modules]
        self._kept = [list(each.values()) for each in self._containers]  # While they live, no other gets their ids.
        self._outline = self._current_outline()

    def has_changed(self) -> bool:
        return self._current_outline() != self._outline

    def _current_outline(self) -> tuple[list[int], list[str]]:
        buffers = [name for each in filter(None, self._buffers) for name, values in each.items() if values is not None]
        return list(map(id, itertools.chain.from_iterable([each.values() for each in self._containers]))), buffers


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
