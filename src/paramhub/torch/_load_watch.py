"""Tells a state dict that is loaded between two local steps from other writes, which are part of those steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from paramhub.torch._host import checksum


class LoadWatch:
    """A hook on the module of one parameter."""

    def __init__(self, module: nn.Module, values: torch.Tensor) -> None:
        self._module, self._values = module, values
        self._checksums: list[int] = []  # of the values before the first load, and after each
        self._handle = RemovableHandle(module._load_state_dict_pre_hooks)
        module._load_state_dict_pre_hooks[self._handle.id] = self

    def __call__(self, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        for name, each in self._module._parameters.items():
            if each is self._values and isinstance(new := state.get(prefix + name), torch.Tensor):
                self._checksums = [*(self._checksums or [checksum(each)]), checksum(new.detach().to(each.dtype))]

    @property
    def has_any(self) -> bool:
        return bool(self._checksums)

    def take(self) -> bool:
        """Whether loads have changed the parameter since the last call. Putting its own values back undoes that."""
        checksums, self._checksums = self._checksums, []
        return bool(checksums) and checksums[0] != checksums[-1]

    def remove(self) -> None:
        self._handle.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a hook that does nothing, and needs no paramhub."""
        return getattr, ("", "format")
