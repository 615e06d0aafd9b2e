"""What the two ways to train have in common, and the usual one: the servers apply each step's gradients."""

import collections
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from paramhub._client.adapter import are_joined
from paramhub._client.batch import Sums
from paramhub._client.worker import Worker
from paramhub._core.errors import ClusterLost
from paramhub._core.rule import Rule
from paramhub._protocol.control import Clip
from paramhub.torch import _entries
from paramhub.torch._checkpoints import Checkpoints
from paramhub.torch._claims import Claim, Claims
from paramhub.torch._host import to_host
from paramhub.torch._offers import Offers
from paramhub.torch._registry import Registry, Write
from paramhub.torch._settings import Settings
from paramhub.torch._shared import SharedTable, SharedTensor
from paramhub.torch._state import ServerState
from paramhub.torch._sync import ModelSync


class Wrapped(NamedTuple):
    """The arguments of `DistributedOptimizer` that every mode takes."""

    optimizers: Sequence[Optimizer]
    model: nn.Module
    worker: Worker
    bits: int | None
    reset: bool | None
    secure_range: float | None


class Mode(ABC):
    """Everything is read from the wrapped optimisers at each step, so they and their wrapper cannot part."""

    streams = False

    def __init__(self, wrapped: Wrapped, outer: Rule | None = None) -> None:
        optimizers, model, worker, bits, reset, secure_range = wrapped
        self.registry = Registry.of(worker)
        self.sync = ModelSync(self.registry, model, secure_range, self.streams)
        self.claims = Claims(optimizers, self.sync, outer, bits)
        self.settings, self.checkpoints = Settings(self.claims, self.registry), Checkpoints(self)
        self.states = {each: ServerState(each, self.claims, self.settings) for each in optimizers}
        self._is_stepping = self._is_unwrapped = False
        self.checkpoints.require_whole(has_key=False)
        self.sync.check_embeddings((each for _, group in self.claims.groups() for each in group["params"]), not outer)
        for earlier in {guard.mode for each in optimizers for guard in _Guard.all_in(each)}:
            earlier.unwrap()
        for earlier in self.registry.modes:
            if not earlier.claims.all.keys().isdisjoint(
                each for _, group in self.claims.groups() for each in group["params"]
            ):
                earlier.end_local_steps()
        self.claims.follow(reset)
        self.registry.pull(
            part for part in self.sync.parameters.values() if part.state_owner and not part.written(True)
        )
        self.registry.modes = [*(each for each in self.registry.modes if each.claims.is_in_use()), self]
        self._hooks = [hook for each in optimizers for hook in self.checkpoints.hook_into(each)]
        self._hooks += [each.register_step_pre_hook(_Guard(self)) for each in optimizers]

    @property
    def is_in_use(self) -> bool:
        return not self._is_unwrapped and self.claims.is_in_use()

    @abstractmethod
    def step(self, weight: float, max_norm: float | None) -> None:
        """Uses the gradients of the optimisers' parameters, unless `weight` is 0."""

    @abstractmethod
    def take_loaded(
        self, optimizer: Optimizer, extra: Mapping[str, Any], rounds: Mapping[torch.Tensor, int], has_state: bool
    ) -> None:
        """Call it when torch has loaded a state dict into an optimiser. `extra` is what `extend` had added."""

    def extend(self, state: dict[int, Any], claims: Mapping[int, Claim]) -> dict[str, Any]:
        """Completes the `state` of a state dict, and returns what else is needed to resume."""
        return {}

    def has_loaded_steps(self) -> bool:
        """Whether a loaded state dict was saved between two rounds."""
        return False

    def end_local_steps(self) -> None:  # noqa: B027
        """Pushes the steps that this worker has taken since the last round."""

    def drop_loaded(self) -> None:
        for state in self.states.values():
            state.mark_sent()

    def follow(self) -> None:
        """Takes up what the user has done to the model and to the optimisers."""
        if self._is_unwrapped:
            raise RuntimeError("a later DistributedOptimizer has wrapped the same optimiser; use that one")
        self.claims.follow()

    def flush(self) -> None:
        self.follow()
        self._outdate_copies()
        self.registry.settle_set_up()
        self.end_local_steps()
        self._send_writes(thorough=True, pushing=False, wait=False)
        self.sync.refresh()

    def finish(self) -> None:
        """Sends what the servers still lack, as the worker leaves."""
        if self.is_in_use:
            self.registry.settle_set_up()
            self.end_local_steps()
            self._send_writes(thorough=True, pushing=False, wait=self.registry.adapter.is_launched)

    def unwrap(self) -> None:
        """Gives the optimisers back, with their state unless their worker has left."""
        if not self.registry.adapter.has_left:
            self.end_local_steps()
        for hook in self._hooks:
            hook.remove()
        for claim in [claim for claim in self.claims.all.values() if not claim.given]:
            self.claims.release(claim)
        self._is_unwrapped = True

    def _begin(self, counts: bool) -> None:
        """Does all that comes before a step's gradients."""
        if any(each.grad is not None for each in self.claims.strays):
            raise ValueError("the optimiser has a parameter with a gradient that is no longer in the model")
        self._outdate_copies()
        if not counts:
            for buffer in self.sync.buffers:
                if buffer.is_spoiled():
                    buffer.take_pulled()
        is_first, must_agree = not self.settings.has_stepped, self.registry.has_stepped
        self.registry.begin_training()
        self.checkpoints.settle(keep=True)
        self.settings.prepare()
        self._send_writes(is_first, pushing=True, wait=True, must_agree=must_agree and not is_first)
        for part in self.sync.parts if is_first else ():
            part.forget_own()

    def _outdate_copies(self) -> None:
        for part in self.sync.parameters.values():
            if isinstance(part, SharedTable):
                part.rows.outdate_copies()

    def _send_writes(self, thorough: bool, pushing: bool, wait: bool, must_agree: bool = False) -> None:
        edited = [(state, claims) for state in self.states.values() if (claims := state.edited())]
        if claims := [claim for _, its in edited for claim in its]:
            for claim in claims:
                claim.options = None
            self.settings.take_over(claims)
        writes = self.sync.writes(thorough, pushing)
        if must_agree and writes:  # If all parameters were written, the workers have loaded a model each.
            written = {write.part for write in writes}
            must_agree = any(
                each.parameter.requires_grad and each.part not in written for each in self.claims.all.values()
            )
        writes += [Write(None, state.replacements(its)) for state, its in edited]
        self.registry.send(writes, wait, must_agree)
        for state in self.states.values():
            state.mark_sent()

    def _first_not_finite(self) -> str | None:
        """The name of a gradient with NaN or infinity, which would stay in the optimiser's state for good."""
        for parameter, claim in self.claims.all.items():
            if parameter.grad is not None and not parameter.grad.detach().float().sum().isfinite():
                return claim.part.name
        return None

    @staticmethod
    def _tables(claims: Iterable[Claim]) -> list[SharedTable]:
        return [claim.part for claim in claims if isinstance(claim.part, SharedTable)]


class ServerSteps(Mode):
    """Pushes gradients. The wrapped optimisers' `state` is a view of the servers'."""

    def __init__(self, wrapped: Wrapped) -> None:
        super().__init__(wrapped)
        self._offers = Offers(self.registry.adapter)
        for each in wrapped.optimizers:
            self.take_loaded(each, {}, {}, not all(map(_entries.is_blank, each.state.values())))
        for table in self._tables(self.claims.all.values()):
            table.rows.next_step_commits = True

    def step(self, weight: float, max_norm: float | None) -> None:
        self._run_hooks("_optimizer_step_pre_hooks", weight)
        spoiled = weight and any(buffer.is_spoiled() for buffer in self.sync.buffers) and self._first_not_finite()
        self._begin(counts=bool(weight) and not spoiled)
        claims, tensors, pushes = self.claims.all.values(), [], []
        for claim in claims:
            if isinstance(part := claim.part, SharedTensor):
                if (grad := claim.parameter.grad) is not None and weight:
                    pushes.append((part.tensor, to_host(grad)))
                if grad is not None or claim.parameter.requires_grad:
                    tensors.append(part)
        self.registry.adapter.push(pushes)
        self._offers.end_step(tensors)
        tables = self._tables(claims)
        if weight:
            _push_gradients(tables)
        clip = None if max_norm is None else Clip(max_norm, [claim.part.name for claim in claims])
        self.sync.commit(weight, [*tensors, *(table for table in tables if table.rows.held)], clip)
        self._run_hooks("_optimizer_step_post_hooks", weight)

    def follow(self) -> None:
        super().follow()
        for optimizer, state in self.states.items():
            if optimizer.state is not state:  # The user has assigned a new one.
                state.clear()
                self.take_loaded(optimizer, {}, {}, True)

    def take_loaded(
        self, optimizer: Optimizer, extra: Mapping[str, Any], rounds: Mapping[torch.Tensor, int], has_state: bool
    ) -> None:
        if has_state:
            self.states[optimizer].load(optimizer.state, rounds)
        optimizer.state = self.states[optimizer]  # type: ignore[assignment]

    def unwrap(self) -> None:
        self._offers.stop()
        for optimizer, state in self.states.items():
            try:
                kept = dict(state) if self.settings.has_stepped or state.edited() else {}
            except ClusterLost:  # The servers have the state, and a worker's first optimiser goes on with it.
                kept = {}
            optimizer.state = collections.defaultdict(dict, kept)
        super().unwrap()

    def _run_hooks(self, kind: str, weight: float) -> None:
        for optimizer in self.claims.optimizers if weight else ():
            for hook in list(getattr(optimizer, kind).values()):
                if not isinstance(hook, _Guard):
                    hook(optimizer, (optimizer,), {})


class _Guard:
    """Refuses a step of a wrapped optimiser by itself, which would train this worker's copy alone."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        if not self.mode._is_stepping:
            raise RuntimeError(
                f"this {type(optimizer).__name__} is wrapped, so call `step` of its DistributedOptimizer; "
                "to train without the servers, make a new optimiser"
            )

    @staticmethod
    def all_in(optimizer: Optimizer) -> list["_Guard"]:
        return [hook for hook in optimizer._optimizer_step_pre_hooks.values() if isinstance(hook, _Guard)]


def _push_gradients(tables: Iterable[SharedTable]) -> None:
    """Pushes a look-up's sums at once, if they still are the gradients of all its tables. The rest go one by one."""
    groups: dict[Sums | None, list[SharedTable]] = {}
    for table in tables:
        if total := table.parameter.gradient.total:
            groups.setdefault(total.sums(), []).append(table)
    for sums, members in groups.items():
        if sums and len(members) == len(sums.lookup.tables.names) and are_joined(sums.lookup, members[0].table):
            sums.push()
        else:
            for table in members:
                assert table.parameter.gradient.total
                table.table.push(*table.parameter.gradient.total.used())
