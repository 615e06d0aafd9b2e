"""What a model consists of, by the names that the servers know it under."""

from typing import NamedTuple

import torch
from torch import nn

from paramhub.torch._embedding import TableModule


class BufferPlace(NamedTuple):
    """Modules may replace a buffer rather than change it, so it is looked up each time."""

    module: nn.Module
    attribute: str

    def get(self) -> torch.Tensor:
        buffer: torch.Tensor = getattr(self.module, self.attribute)
        return buffer


class Parts:
    """Each is named by its first path, so that tied ones are one. Buffers that `state_dict` omits are left out."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, BufferPlace] = {}
        self.tables: dict[str, TableModule] = {}
        seen: set[torch.Tensor] = set()
        for path, module in model.named_modules():
            path = ".".join(part for part in path.split(".") if part != "_orig_mod")  # torch.compile's wrapper
            if isinstance(module, TableModule):
                self.tables[path or "embedding"] = module
                seen.add(module._anchor)
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for attribute, values in own:
                if values in seen or attribute in module._non_persistent_buffers_set:
                    continue
                seen.add(values)
                name = f"{path}.{attribute}" if path else attribute
                _require_values(name, values)
                if isinstance(values, nn.Parameter) and values.is_floating_point():
                    self.parameters[name] = values
                else:
                    self.buffers[name] = BufferPlace(module, attribute)


def _require_values(name: str, values: torch.Tensor) -> None:
    if nn.parameter.is_lazy(values):
        raise ValueError(f"{name!r} has no shape yet; run one forward pass through its lazy module first")
    if values.is_meta:
        raise ValueError(f"{name!r} is on the meta device, so it has no values; move the model with to_empty first")
    if isinstance(values, nn.Parameter) and (values.is_complex() or values.layout != torch.strided):
        raise TypeError(f"{name!r} is {values.dtype}, {values.layout}; servers hold dense tensors of real numbers")
