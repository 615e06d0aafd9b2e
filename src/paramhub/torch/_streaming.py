"""Streaming DiLoCo (Douillard et al., arXiv 2501.18512): local steps whose rounds come one fragment at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from paramhub._client.adapter import pull_into
from paramhub._client.background import BackgroundStep
from paramhub._core.rule import Rule
from paramhub._core.spec import Change
from paramhub._store.arrays import Floats
from paramhub.torch._buffers import SharedBuffer
from paramhub.torch._claims import Claim
from paramhub.torch._host import to_host
from paramhub.torch._local_steps import LocalSteps
from paramhub.torch._modes import Wrapped
from paramhub.torch._shared import Shared, SharedTensor

_NEXT = "next fragment"  # a note on the first parameter's rule


class _Flight(NamedTuple):
    """A round on its way, with the values that each part had when it left, and those that come back."""

    step: BackgroundStep
    parts: list[SharedTensor | SharedBuffer]
    sent: list[Floats]
    pulled: list[Floats]


class Streaming(LocalSteps):
    """Each fragment has a round every `period` steps. Its result is added in `overlap` steps later.

    What a worker learns in between stays in its model, and goes into the fragment's next round. `_steps` counts the
    steps since the last flush.
    """

    streams = True

    def __init__(self, wrapped: Wrapped, period: int, outer: Rule, fragments: int, overlap: int) -> None:
        self._ends = [(k + 1) * period // fragments for k in range(fragments)]  # the step of each fragment's round
        self._weights, self._overlap = [0.0] * fragments, overlap
        self._flight: _Flight | None = None
        self._corrections: dict[str, torch.Tensor] = {}  # by name: what a round that has landed is yet to add
        self._knows_place = self._has_merged = False
        super().__init__(wrapped, period, outer)

    def step(self, weight: float, max_norm: float | None) -> None:
        if self.registry.adapter.deals_tasks:
            raise ValueError(
                "with fragments or overlap, a batch counts in several rounds, so worker.tasks and worker.batches could "
                "not make it count exactly once; give each worker its own share of the data"
            )
        super().step(weight, max_norm)

    def extend(self, state: dict[int, Any], claims: Mapping[int, Claim]) -> dict[str, Any]:
        self._land()
        extra = super().extend(state, claims)
        return extra | {"weights": list(self._weights), "corrections": list(self._corrections.items())}

    def _resume_between_rounds(self, counts: bool) -> None:
        if loaded := self._loaded:
            self._land()
            super()._resume_between_rounds(counts)
            weights, self._corrections = loaded.get("weights", []), dict(loaded.get("corrections", []))
            self._weights = list(weights) if len(weights) == len(self._ends) else [self._weight] * len(self._ends)
            self._knows_place = True

    def _take_loads(self) -> list[Shared]:
        if self._flight and any(part.loads and part.loads.has_any for part in self._tensors()):
            self._land()
        for part in (loaded := super()._take_loads()):
            self._corrections.pop(part.name, None)
        return loaded

    def _after_step(self, weight: float) -> None:
        self._weights, self._steps = [each + weight for each in self._weights], self._steps + 1
        self._weight = max(self._weights)
        if self._overlap and self._fragment_at(self._steps - self._overlap) is not None:
            self._merge()
        if (fragment := self._fragment_at(self._steps)) is None:
            return
        fragment = self._aligned(fragment)
        self._note_next((fragment + 1) % len(self._ends))
        weight, self._weights[fragment], claims = self._weights[fragment], 0.0, self._fragments()[fragment]
        if self._overlap:
            self._send(weight, claims, with_buffers=fragment == len(self._ends) - 1)
        else:
            self._commit(weight, claims, {})

    def _end_round(self) -> None:
        """A flush sends all fragments in one round, and starts a new period."""
        self._land()
        for part in self._tensors() if self._fragment_at(self._steps) is not None else ():
            # Its round has only just left, so it has no steps for another.
            if self._corrections.pop(part.name, None) is not None and (start := part.end_local_steps()) is not None:
                part.values.detach().copy_(start)
        self._merge()
        self._weight, self._weights = max(self._weights), [0.0] * len(self._ends)
        self._note_next(0)
        super()._end_round()

    def _fragment_at(self, step: int) -> int | None:
        place = (step - 1) % self._period + 1
        return self._ends.index(place) if step > 0 and place in self._ends else None

    def _tensors(self) -> list[SharedTensor]:
        return [claim.part for claim in self.claims.all.values() if isinstance(claim.part, SharedTensor)]

    def _fragments(self) -> list[list[Claim]]:
        """Deals the parameters out, the largest first, each to the fragment with the fewest trained values."""
        fragments, sizes = [list[Claim]() for _ in self._ends], [0] * len(self._ends)
        for claim in sorted(self.claims.all.values(), key=lambda each: -each.parameter.numel()):
            fragments[smallest := sizes.index(min(sizes))].append(claim)
            sizes[smallest] += claim.parameter.numel() * claim.parameter.requires_grad
        return fragments

    def _note_next(self, fragment: int) -> None:
        if len(self._ends) > 1:
            self.registry.adapter.configure(self._tensors()[0].name, Change({}, notes={_NEXT: fragment}))

    def _aligned(self, own: int) -> int:
        """Under BSP all must send the same fragment, also a worker that was restarted or has waited at a barrier."""
        adapter, knows_place, self._knows_place = self.registry.adapter, self._knows_place, False
        if knows_place or len(self._ends) == 1 or not adapter.config.in_lockstep:
            return own
        spec = adapter.find(self._tensors()[0].name)
        due = spec.rule.notes.get(_NEXT, own) % len(self._ends) if spec else own
        self._steps += (self._ends[due] - self._ends[own]) % self._period
        return due

    def _send(self, weight: float, claims: list[Claim], with_buffers: bool) -> None:
        tensors = [part for claim in claims if isinstance(part := claim.part, SharedTensor)]
        tensors = [part for part in tensors if part.values.requires_grad or part.start is not None]
        buffers = [buffer for buffer in self.sync.buffers if buffer.tensor and with_buffers]
        pushes = self.sync.buffer_pushes(buffers) if weight else []
        sent = [to_host(part.values).copy() for part in tensors]
        for part, values in zip(tensors, sent, strict=True):
            if part.start is None:
                part.begin_local_steps()
            elif (moved := part.start.numpy() - values).any():
                pushes.append((part.tensor, moved))
        sent += [buffer.current() for buffer in buffers]
        handles = [part.tensor for part in tensors] + [buffer.tensor for buffer in buffers if buffer.tensor]
        pulled, adapter = [np.empty(each.shape, np.float32) for each in handles], self.registry.adapter

        def work() -> None:
            for tensor, values in pushes:
                tensor.push(values)
            try:
                self.sync.step(weight, handles)
            finally:
                pull_into(handles, [each.reshape(-1) for each in pulled])

        self._flight = _Flight(adapter.in_background(work), [*tensors, *buffers], sent, pulled)

    def _land(self) -> None:
        """Waits for the round, if one is on its way. The model stays as it is, so this may come at any time."""
        if not (flight := self._flight):
            return
        self._flight, refusal = None, None
        try:
            flight.step.wait()
        except ValueError as error:  # The step was discarded, and the others' round has come back all the same.
            refusal = error
        for part, sent, pulled in zip(flight.parts, flight.sent, map(torch.from_numpy, flight.pulled), strict=True):
            part.rebase(pulled)
            self._corrections[part.name] = pulled - torch.from_numpy(sent)
        if refusal:
            self._merge()
            raise refusal

    def _merge(self) -> None:
        self._land()
        corrections, self._corrections = self._corrections, {}
        parts: list[SharedTensor | SharedBuffer] = [*self._tensors(), *self.sync.buffers]
        for part in parts:
            if (correction := corrections.get(part.name)) is not None and correction.any():
                part.shift(correction)
        # At first, another worker may have loaded weights into frozen parameters.
        frozen = (
            []
            if self._has_merged
            else [part for part in self.sync.parameters.values() if not part.values.requires_grad]
        )
        self.registry.pull([*frozen, *(buffer for buffer in self.sync.buffers if not buffer.tensor)])
        self._has_merged = True
