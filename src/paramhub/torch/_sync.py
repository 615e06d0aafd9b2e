"""Keeps a worker's model and the parameters on the servers in step."""

import gc
import warnings
import weakref
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch

from paramhub import rules
from paramhub._client.adapter import WorkerAdapter
from paramhub._client.tensor import Tensor
from paramhub._client.worker import Worker
from paramhub._rule import Rule, require_room
from paramhub._spec import Change, Spec
from paramhub.torch._contents import ModelContents
from paramhub.torch._host import fits_float32, pull_into, to_host
from paramhub.torch._server_rules import is_placeholder, placeholder, require_same_kind, with_room_for_momentum
from paramhub.torch._shared import SharedBuffer, SharedParameter


class _WorkerState:
    """What the optimisers of one worker know of each other, by name. It keeps no model alive."""

    def __init__(self) -> None:
        self.owners: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
        self.shared: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.has_begun = False  # whether any of them has begun a step


_states: weakref.WeakKeyDictionary[Worker, _WorkerState] = weakref.WeakKeyDictionary()


class ModelSync:
    """Declares every part of the model, and fills it with the servers' values.

    Parameters that the optimisers do not hold are declared too, so that they are equal on all workers, are saved, and
    can be trained later. If they exist, they may have any rule.
    """

    def __init__(
        self,
        worker: Worker,
        contents: ModelContents,
        rule_of: Mapping[torch.Tensor, Rule],
        held: Set[torch.Tensor],
        bits: int | None,
    ) -> None:
        self.parameters: dict[torch.Tensor, SharedParameter] = {}
        self.worker, self.adapter = worker, WorkerAdapter(worker)
        self._state = _states.setdefault(worker, _WorkerState())
        self._bits, self._has_begun, self._has_committed = bits, False, False
        self._buffers: list[SharedBuffer] = []
        for name, values in contents.parameters.items():
            trained = values in held
            tensor = self._declare(name, values, rule_of[values], trained, self._bits_of(values) if trained else None)
            shared = self._share(name, SharedParameter(values, contents.attributes[name], tensor))
            self.parameters[values] = shared
            if values in held and shared.start is not None:  # An earlier optimiser's local steps were never flushed.
                shared.start = None
                shared.remember()
        for name, values in contents.buffers.items():
            if fits_float32(values):
                tensor = self._declare(name, values, rules.Replace(), trained=True)
                self._buffers.append(self._share(name, SharedBuffer(values, contents.attributes[name], tensor)))
        for name, connection in contents.tables.items():
            if worker.rank:
                worker.table(name)  # This waits for rank 0 to create it.
            connection.table = worker.table(name, connection.anchor.shape[1], **connection.declaration)
            connection.next_step_commits = True
        self._warn_of_namesakes({**contents.parameters, **contents.tables})
        self.refresh()

    def __del__(self) -> None:
        if written := self._written(thorough=False):
            names = _listed([each.tensor.name for each in written])
            _warn(
                f"what was written into {names} never reached the servers, as no optimizer.step() or flush() followed"
            )

    def follow_replacements(self) -> dict[torch.Tensor, torch.Tensor]:
        """The new tensor for each parameter that its module has replaced."""
        replaced = {}
        for known, shared in self.parameters.items():
            shared.follow_module()
            if shared.values is not known:
                replaced[known] = shared.values
        if replaced:
            self.parameters = {shared.values: shared for shared in self.parameters.values()}
        return replaced

    def begin_step(self, counts: bool) -> None:
        """Sends what the user has written since the last step. A step that `counts` takes the buffers along itself."""
        if not self._state.has_begun:
            self._warn_of_unclaimed()
        written = self._written(thorough=not self._has_begun)
        self._overwrite(written, self._buffers if written and not counts else [])
        self._has_begun = self._state.has_begun = True

    def commit(self, weight: float, trained: Iterable[torch.Tensor]) -> None:
        """Ends the worker's step with the buffers in it, and takes the new values, even if the step is refused."""
        # At first, another worker may have loaded weights into frozen parameters too.
        pulled = self._without_local_steps(trained if self._has_committed else self.parameters)
        self._has_committed = True
        steps = self.worker.steps
        try:
            for buffer in self._buffers if weight else ():
                if (values := buffer.written_values()) is not None:
                    buffer.tensor.push(to_host(values))
            self.adapter.prefetch(self._tensors_of(pulled))
            self.worker.step(weight)
        except ValueError:
            if self.worker.steps == steps:
                self.worker.step(0)  # The others need not wait for this worker's next batch.
            self._pull(pulled)
            raise
        self._pull(pulled)

    def refresh(self) -> None:
        """Gives the whole model the servers' values, after sending them what was written into it."""
        self._overwrite(self._written(thorough=True), self._buffers)
        self._pull(self._without_local_steps(self.parameters))

    def start_training(self, parameter: torch.Tensor, rule: Rule) -> None:
        """Gives a parameter this rule in place of its placeholder, or else checks it and declares its settings."""
        name = self.parameters[parameter].tensor.name
        self._declare(name, parameter, rule, trained=True)

    def set_bits(self, parameter: torch.Tensor) -> None:
        """Gives this optimiser's `bits` to a parameter that it has just begun to train."""
        if bits := self._bits_of(parameter):
            shared = self.parameters[parameter]
            shared.tensor = self.worker.tensor(shared.tensor.name, bits=bits)

    def configure(self, parameter: torch.Tensor, rule: Rule) -> None:
        """`Tensor.configure`, without checking the same settings again for each of hundreds of tensors."""
        self.adapter.configure(self.parameters[parameter].tensor.name, lambda spec: _change(spec, rule))

    def _bits_of(self, parameter: torch.Tensor) -> int | None:
        """A frozen parameter is hardly ever sent, so rounding it would only do harm."""
        return self._bits if parameter.requires_grad else None

    def _written(self, thorough: bool) -> list[SharedParameter]:
        return [each for each in self.parameters.values() if each.was_written(thorough)]

    def _overwrite(self, written: list[SharedParameter], buffers: list[SharedBuffer]) -> None:
        """Makes the values of these parameters, and of those of the buffers that differ, the servers' values."""
        if self.adapter.restarted and not self._state.has_begun:
            if written:
                self._discard_writes(written)
            return
        writes = {each.tensor: to_host(each.values) for each in written}
        for buffer in buffers:
            if (values := buffer.changed_values()) is not None and fits_float32(values):
                writes[buffer.tensor] = to_host(values)
        if writes:
            self.adapter.overwrite(writes)
        for each in written:
            each.remember()

    def _without_local_steps(self, parameters: Iterable[torch.Tensor]) -> list[SharedParameter]:
        """Leaves out those that are between two rounds of another optimiser, whose steps a pull would undo."""
        return [each for parameter in parameters if (each := self.parameters[parameter]).start is None]

    def _tensors_of(self, shared: list[SharedParameter]) -> list[Tensor]:
        """Those of these parameters, and then those of all buffers."""
        return [each.tensor for each in shared] + [each.tensor for each in self._buffers]

    def _pull(self, shared: list[SharedParameter]) -> None:
        pull_into(self._tensors_of(shared), [each.values for each in shared] + [each.pulled for each in self._buffers])
        for each in shared:
            each.remember()
        for buffer in self._buffers:
            buffer.take_pulled()

    def _declare(self, name: str, values: torch.Tensor, rule: Rule, trained: bool, bits: int | None = None) -> Tensor:
        initial = to_host(values)
        if self.worker.rank:
            self.worker.tensor(name)  # This waits for rank 0 to create it.
        if not (spec := self.adapter.find(name)):
            rule = with_room_for_momentum(rule)
            rule = rule if trained else placeholder(rule, values.requires_grad)
            return self.worker.tensor(name, initial, rule, bits=bits)
        existing = self.worker.tensor(name, initial, bits=bits)
        if trained and is_placeholder(spec):
            self.adapter.configure(name, lambda spec: _change(spec, rule))
        elif trained:
            require_same_kind(spec, rule)
            self.worker.tensor(name, rule=rule)
        return existing

    def _share(self, name: str, new: SharedParameter | SharedBuffer) -> Any:
        """The object that an earlier optimiser has for the same tensor of the model, or else the new one."""
        earlier = self._state.shared.get(name)
        if type(earlier) is type(new) and earlier.attribute.get() is new.attribute.get():
            if isinstance(earlier, SharedParameter):
                earlier.follow_module()
                earlier.tensor = new.tensor  # A handle keeps the `bits` that it was opened with.
            return earlier
        self._state.shared[name] = new
        return new

    def _discard_writes(self, written: list[SharedParameter]) -> None:
        """The script of a restarted worker loads its old weights again, but the servers have moved on since."""
        loaded = [each.values.detach().clone() for each in written]
        self._pull(self._without_local_steps(self.parameters))
        if names := [each.tensor.name for each, old in zip(written, loaded, strict=True) if not each.values.equal(old)]:
            _warn(
                f"the values that were loaded into {_listed(names)} are ignored, as this worker was restarted or its "
                "job has resumed: it goes on from the servers' values"
            )

    def _warn_of_namesakes(self, parts: Mapping[str, object]) -> None:
        def clashes() -> list[str]:
            return [name for name, part in parts.items() if self._state.owners.get(name, part) is not part]

        if clashes():
            gc.collect()  # The earlier model may be garbage that only a cycle keeps.
        if names := clashes():
            _warn(
                f"another network of this worker also has the names {_listed(names)}, so the two share those weights; "
                "to keep them apart, give each a name of its own, as in nn.ModuleDict({'critic': critic})"
            )
        self._state.owners.update(parts)

    def _warn_of_unclaimed(self) -> None:
        if names := self.adapter.unclaimed():
            _warn(
                f"the cluster has loaded {_listed(names)}, which no worker has declared; if the model has those under "
                "other names now, they start afresh. Rename them with cluster.load(path, names={old: new})"
            )


def _change(spec: Spec, rule: Rule) -> Change:
    if not is_placeholder(spec):
        require_same_kind(spec, rule)
        require_room(spec.rule, rule._spec)
        return Change(rule._spec.settings)
    try:
        require_room(spec.rule, rule._spec)
    except ValueError:
        raise ValueError(
            f"{spec.name!r} was created while no optimiser held it, and has no room for the state of this one; "
            "give the first DistributedOptimizer a list of all optimisers, or only its own part of the model"
        ) from None
    return Change(rule._spec.settings, rule._spec.code)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)
