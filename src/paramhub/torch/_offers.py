"""Lets dense gradients leave for servers on other hosts during the backward pass."""

import functools
import weakref

import torch
from torch.utils.hooks import RemovableHandle

from paramhub._client.adapter import WorkerAdapter
from paramhub.torch._host import to_host
from paramhub.torch._shared import SharedTensor

_LEAST_VALUES = 2**14  # A smaller gradient takes less time to send than its hook takes to run.


class Offers:
    """Offers each gradient to the worker once it has been through as many backward passes as in the last step.

    The step still pushes the gradients as they then are, so clipping them or adding noise in between changes no result,
    and the servers never get the key to what had left.
    """

    def __init__(self, adapter: WorkerAdapter) -> None:
        self._adapter = adapter
        self._hooked: set[SharedTensor] = set()
        self._hooks: list[RemovableHandle] = []
        self._passes: dict[SharedTensor, int] = {}  # since the last step
        self._last_passes: dict[SharedTensor, int] = {}
        self.stop = weakref.finalize(self, _remove, self._hooks)

    def end_step(self, pushed: list[SharedTensor]) -> None:
        self._passes, self._last_passes = {}, self._passes
        for part in pushed if self._adapter.has_remote_servers else ():
            if part not in self._hooked and part.values.numel() >= _LEAST_VALUES and part.values.requires_grad:
                hook = functools.partial(_on_gradient, weakref.ref(self), weakref.ref(part))
                self._hooks.append(part.values.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
                self._hooked.add(part)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note_gradient(self, part: SharedTensor, grad: torch.Tensor | None) -> None:
        passes = self._passes[part] = self._passes.get(part, 0) + 1
        is_plain = type(grad) is torch.Tensor and grad.is_cpu and grad.layout is torch.strided
        if grad is not None and is_plain and passes == self._last_passes.get(part) and grad.shape == part.tensor.shape:
            self._adapter.offer(part.tensor, to_host(grad).reshape(-1))


def _on_gradient(offers: weakref.ref[Offers], part: weakref.ref[SharedTensor], parameter: torch.Tensor) -> None:
    if torch.compiler.is_compiling():  # Compiled autograd gives all gradients at once.
        return
    if (its_offers := offers()) and (its_part := part()):
        its_offers.note_gradient(its_part, parameter.grad)


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
