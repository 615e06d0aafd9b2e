"""`EmbeddingCollection`: many tables in one request."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from paramhub.torch._embedding import Embedding, EmbeddingBag, TableModule
from paramhub.torch._lookup import look_up, outside_graph, prefetch, refuse_tracing
from paramhub.torch._reads import Read

Inputs = Mapping[str, torch.Tensor | Sequence[torch.Tensor | None]]


class EmbeddingCollection(nn.ModuleDict):
    """An `nn.ModuleDict` of `Embedding` and `EmbeddingBag` modules, of any dims and rules, that are looked up together.

    It gives the names and the bits of the same modules in a plain `ModuleDict`, for one request to each server. A
    module with hooks or with a `forward` of its own is called by itself, so that they run.

    Args:
        modules: The modules by their keys.
    """

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if not isinstance(module, TableModule):
            raise TypeError(f"{name!r} must be an Embedding or EmbeddingBag of paramhub.torch, not {module!r:.80}")
        super().add_module(name, module)

    @outside_graph
    def forward(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        """Calls the modules, with one request to each server.

        Args:
            inputs: For any of the keys, that module's argument, or a tuple of its arguments such as `(ids, offsets)`.

        Returns:
            The output for each of those keys.
        """
        refuse_tracing()
        keys, modules, reads = self._reads(inputs)
        outputs = dict(zip(keys, look_up(modules, reads), strict=True)) if keys else {}
        if len(outputs) == len(inputs):
            return outputs
        return {key: outputs[key] if key in outputs else self[key](*arguments(inputs[key])) for key in inputs}

    @outside_graph
    def prefetch(self, inputs: Inputs, *, stale: bool = False) -> None:
        """Says what `forward` will get after the next step, so that those rows come with the step's reply.

        It changes no result, even if the hint is wrong.

        Args:
            inputs: As for `forward`.
            stale: Reads the rows now, in the background. They then miss that step.
        """
        keys, modules, reads = self._reads(inputs)
        if keys:
            prefetch(modules, reads, stale)

    def _reads(self, inputs: Inputs) -> tuple[list[str], list[TableModule], list[Read]]:
        """The keys, modules and reads of those inputs that can go into one request."""
        if not isinstance(inputs, Mapping):
            raise TypeError(f"a collection takes a dict from its keys to their ids, not {type(inputs).__name__}")
        keys, modules, reads = [], [], []
        for key, value in inputs.items():
            if (module := self._modules.get(key)) is None:
                raise KeyError(f"the collection has no module {key!r}; it has {list(self)!r:.400}")
            if isinstance(module, TableModule) and is_plain(module):
                try:
                    reads.append(module._read(*arguments(value)))
                except (TypeError, ValueError) as error:
                    raise type(error)(f"the input for {key!r}: {error}") from None
                keys.append(key)
                modules.append(module)
        return keys, modules, reads


def arguments(value: Any) -> Sequence[Any]:
    """A list counts as a tuple, since a `DataLoader` turns one into the other."""
    return value if isinstance(value, (tuple, list)) else (value,)


def is_plain(module: TableModule) -> bool:
    """Whether a call of the module does nothing but look up."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return not hooks and type(module).forward in (Embedding.forward, EmbeddingBag.forward)
