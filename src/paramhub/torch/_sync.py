"""Keeps one model of a worker and its parameters on the servers in step."""

import contextlib
import functools
from collections.abc import Callable, Iterable

import torch
from torch import nn

from paramhub._client.tensor import Tensor
from paramhub._core.rule import Rule
from paramhub._core.spec import EXACT
from paramhub._protocol.control import Clip
from paramhub._store.arrays import Floats
from paramhub._store.rehearsal import prepare_look_ups
from paramhub.torch._buffers import SharedBuffer
from paramhub.torch._contents import ModelContents, Structure
from paramhub.torch._convert import is_convertible
from paramhub.torch._host import fits_float32, to_host
from paramhub.torch._parameter import TableParameter
from paramhub.torch._registry import Part, Registry, Write, listed, warn
from paramhub.torch._rows import Trainer
from paramhub.torch._server_rules import PLACEHOLDER, generation_of, is_placeholder, with_notes
from paramhub.torch._shared import Shared, SharedTable, SharedTensor

# For a parameter that an optimiser trains: its rule and its bits.
Training = Callable[[torch.Tensor], tuple[Rule, int | None] | None]

_WORTH_CONVERTING = 2**19  # values in a model's embeddings


class ModelSync:
    """Declares every part of the model, and fills it with the servers' values.

    Parameters that no optimiser holds are declared too, so that they are equal on all workers, are saved, and can be
    trained later.
    """

    def __init__(self, registry: Registry, model: nn.Module, secure_range: float | None, streams: bool) -> None:
        self._secure_range, self._streams = secure_range, streams
        self.registry, self.model, self._worker, self._adapter = registry, model, registry.worker, registry.adapter
        self.parameters: dict[torch.Tensor, Shared] = {}
        self.buffers: list[SharedBuffer] = []
        self._structure: Structure | None = None
        self._has_committed = False

    @property
    def parts(self) -> list[Part]:
        return [*self.parameters.values(), *self.buffers]

    def has_changed(self) -> bool:
        return not self._structure or self._structure.has_changed()

    def read_model(self) -> ModelContents:
        for part in self.registry.parts.values():
            if isinstance(part, SharedTensor):
                part.follow_module()
        return ModelContents(self.model, set(self._adapter.names()))

    def declare(self, contents: ModelContents, training: Training, reset: bool | None) -> None:
        """Takes up the model as it now is. `reset` says what becomes of names that another model has used."""
        registry = self.registry
        known = {_identity(part): part for part in [*registry.parts.values(), *self.parts] if not part.replaced}
        parts = {name: known.get(_identity(contents, name)) for name in (*contents.parameters, *contents.buffers)}
        new = {name: self._new_part(contents, name) for name, part in parts.items() if not part}
        self._require_possible(contents, [part for part in parts.values() if isinstance(part, SharedTensor)])
        earlier = {name: registry.parts[name] for name in new if name in registry.parts}
        if reset is None and earlier and not self._is_wrapped():
            raise ValueError(
                f"another model of this worker has used the names {listed(list(earlier))}. Pass reset=True to start "
                "them afresh, as for the next fold, or reset=False to take the servers' values. To keep two networks "
                "apart, give each a name of its own, as in nn.ModuleDict({'critic': critic})"
            )
        fresh = self._start_afresh(new, earlier, training) if earlier and reset is not False else set()
        for name, part in new.items():
            if isinstance(part, SharedBuffer):
                self._declare_buffer(part)
            else:
                self._declare(part, training(part.values), name in earlier and reset is not False)
        if self._structure and not registry.resuming:  # A buffer that is added now, such as a mask, keeps its values.
            fresh |= {name for name, part in new.items() if isinstance(part, SharedBuffer)}
        registry.parts |= new
        current = [part or new[name] for name, part in parts.items()]
        self.parameters = {part.values: part for part in current if isinstance(part, Shared)}
        self.buffers = [part for part in current if isinstance(part, SharedBuffer)]
        own = [part for name in fresh if isinstance(part := new[name], SharedBuffer)]
        registry.pull(part for part in new.values() if not isinstance(part, SharedBuffer) or part not in own)
        self._keep_buffers(own)
        self._structure = Structure(self.model)

    def check_embeddings(self, trained: Iterable[torch.Tensor], every_step: bool) -> None:
        """Refuses or warns of torch's own embeddings where they would do harm."""
        modules = {
            name: each for name, each in self.model.named_modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
        }
        if self._worker.size > 1 and (names := [name for name, each in modules.items() if each.max_norm is not None]):
            raise ValueError(
                f"{listed(names)} has max_norm, so each worker's forward pass would change other rows of its own copy. "
                "Remove it, and normalise the module's output instead"
            )
        others = {
            id(p) for each in self.model.modules() if each not in modules.values() for p in each.parameters(False)
        }
        held = {id(each) for each in trained if each.requires_grad} - others
        large = {
            name: each.weight for name, each in modules.items() if is_convertible(each) and id(each.weight) in held
        }
        if every_step and (size := sum(each.numel() for each in large.values())) >= _WORTH_CONVERTING:
            warn(
                f"the embeddings {listed(list(large))} have {size:,} values, which all travel at each step; "
                "paramhub.torch.convert(model) makes them tables, of which only the rows in use travel"
            )

    def writes(self, thorough: bool, pushing: bool) -> list[Write]:
        """What the user has written into the model. If a step is `pushing`, that takes the averaged buffers along."""
        found = [Write(part, [each]) for part in self.parameters.values() if (each := part.written(thorough))]
        if not (pushing and self._secure_range):
            return found + [Write(part, [each]) for part in self.buffers if (each := part.written(not pushing))]
        if names := [each.name for each in self.buffers if each.has_changed()]:
            raise RuntimeError(
                f"the buffer {listed(names)} has changed, and would reach the servers unmasked. Register it with "
                "persistent=False to keep it on this worker or, if you have loaded it, call optimizer.flush() first"
            )
        return found

    def buffer_pushes(self, buffers: list[SharedBuffer]) -> list[tuple[Tensor, Floats]]:
        """A secure model pushes none. `writes` has refused its step if one has changed."""
        written = () if self._secure_range else ((each.tensor, each.to_push()) for each in buffers)
        return [(tensor, to_host(values.clone())) for tensor, values in written if tensor and values is not None]

    def step(self, weight: float, wanted: list[Tensor], clip: Clip | None = None) -> None:
        """Ends the worker's step, whose reply brings the `wanted` tensors."""
        steps = self._worker.steps
        try:
            self._adapter.prefetch(wanted)
            self._adapter.step(weight, clip)
        except ValueError:
            if self._worker.steps == steps:
                self._worker.step(0)  # The others need not wait for this worker's next batch.
            raise

    def commit(self, weight: float, trained: Iterable[Shared], clip: Clip | None = None) -> None:
        """Ends the worker's step with the buffers in it, and takes the new values, even if the step is refused."""
        # At first, another worker may have loaded weights into frozen parameters too.
        parts: list[Part] = [*(trained if self._has_committed else self.parameters.values())]
        parts += [buffer for buffer in self.buffers if buffer.tensor]
        self._has_committed = True
        try:
            tensors, buffers = self.registry.to_pull(parts)
            for tensor, values in self.buffer_pushes(buffers) if weight else ():
                tensor.push(values)
            self.step(
                weight, [each.tensor for each in tensors] + [each.tensor for each in buffers if each.tensor], clip
            )
        except ValueError:
            self.registry.pull(parts)
            raise
        self.registry.pull(parts)

    def refresh(self) -> None:
        """Gives the whole model the servers' values."""
        stored = set(self._adapter.names()) if self.buffers else ()
        for buffer in self.buffers:
            if buffer.name + EXACT in stored:
                buffer.open_exact()
        self.registry.pull(part for part in self.parts if not part.replaced)

    def _require_possible(self, contents: ModelContents, known: list[SharedTensor]) -> None:
        if (self._secure_range or self._streams) and contents.tables:
            cause = "secure=True, as the ids that a worker reads and pushes cannot be masked"
            cause = cause if self._secure_range else "fragments or overlap, as each look-up waits for the servers"
            raise ValueError(f"the table {listed(list(contents.tables))} cannot have {cause}; use nn.Embedding")
        if not self._secure_range:
            return
        if names := [name for name, each in self.model.named_modules() if getattr(each, "track_running_stats", False)]:
            raise ValueError(
                f"the running statistics of {listed(names)} cannot have secure=True, as they would reach the servers "
                "unmasked; use GroupNorm or LayerNorm, or track_running_stats=False"
            )
        if names := [part.name for part in known if part.secure_range != self._secure_range]:
            raise ValueError(f"an earlier optimiser has declared {listed(names)} with another secure or secure_range")

    def _is_wrapped(self) -> bool:
        """Whether an optimiser has this very model. What replaces one of its modules is then no other network."""
        return bool(self._structure) or any(mode.sync.model is self.model for mode in self.registry.modes)

    def _new_part(self, contents: ModelContents, name: str) -> Part:
        values, attribute = contents.parameters.get(name), contents.attributes[name]
        if values is None:
            return SharedBuffer(self._worker, name, attribute)
        if isinstance(values, TableParameter):
            return SharedTable(self._worker, name, values, attribute)
        return SharedTensor(self._worker, name, values, attribute, self._secure_range)

    def _start_afresh(self, new: dict[str, Part], earlier: dict[str, Part], training: Training) -> set[str]:
        """Replaces what an earlier model has on the servers, and returns those names. That model keeps its values."""
        generations, stored = {}, {name: self._adapter.find(name) for name in earlier}
        for name, old in earlier.items():
            spec, number = stored[name], old.generation if isinstance(old, Shared) else 0
            generations[name] = 1 + (number if self.registry.resuming or not spec else max(number, generation_of(spec)))
        shared = {name: part for name in earlier if isinstance(part := new[name], Shared)}
        # A restarted worker comes here again for each earlier fold.
        is_due = any(not (spec := stored[name]) or generations[name] > generation_of(spec) for name in shared)
        for name, old in earlier.items():
            if isinstance(old, SharedTable):
                old.rows.disconnect(
                    f"a new model has replaced the table {name!r}, which was too large to keep a copy of"
                )
            old.replaced = True
        for name, part in shared.items():
            part.generation = generations[name]
        if self.registry.resuming and not is_due:
            return set()

        def replace(names: list[str]) -> None:
            for name in filter(shared.__contains__, names):
                rule, bits = _rule_of(part := shared[name], training(part.values))
                part.create(with_notes(rule, {"generation": part.generation}), bits, replace=True)

        self.registry.together(dict.fromkeys(earlier, 0), replace, everyone=True)
        for part in shared.values():
            self._adapter.reopen(part.name)
            part.forget_own()
        return set(earlier)

    def _declare(self, part: Shared, training: tuple[Rule, int | None] | None, is_reset: bool) -> None:
        if self._worker.rank:
            if isinstance(part, SharedTable):
                prepare_look_ups(server_is_here=self._adapter.is_beside_servers)
            self._adapter.await_name(part.name)
        (rule, bits), spec = _rule_of(part, training), self._adapter.find(part.name)
        if not spec:
            part.create(rule, bits, replace=False)
        elif isinstance(part, SharedTable) and part.rule and self.registry.resuming and "lr" in spec.rule.settings:
            # A schedule may have scaled the rate.
            rule = rule._kind(**rule._spec.settings | {"lr": spec.rule.settings["lr"]})
        has_own = isinstance(part, SharedTable) and part.rule and not (spec and is_placeholder(spec))
        part.declare(rule if has_own or (spec and not spec.rule.code) else None, bits)
        if isinstance(part, SharedTable):
            part.rows.trainer = Trainer(self._adapter, functools.partial(self._send_table, part))
        if not is_reset:
            part.generation = min(generation_of(part.spec), 1) if self.registry.resuming else generation_of(part.spec)

    def _declare_buffer(self, buffer: SharedBuffer) -> None:
        values = buffer.attribute.get()
        if self._worker.rank and values is not None and not self._adapter.find(buffer.name + EXACT):
            with contextlib.suppress(KeyError):  # Rank 0 has no such buffer.
                self._adapter.await_name(
                    buffer.name if fits_float32(values) or self._adapter.find(buffer.name) else buffer.name + EXACT
                )
        buffer.declare()

    def _keep_buffers(self, buffers: list[SharedBuffer]) -> None:
        """Makes these buffers' values the servers', which may have earlier ones under their names."""
        for buffer in buffers:
            if buffer.tensor:
                buffer.tensor.pull(buffer.pulled.numpy())
        if not self._structure:  # Otherwise the next step takes them along.
            self.registry.send([Write(each, [new]) for each in buffers if (new := each.written(True))], wait=True)

    def _send_table(self, part: SharedTable) -> None:
        self.registry.settle_set_up()
        if write := part.written(thorough=True):
            self.registry.send([Write(part, [write])], wait=False)


def _rule_of(part: Shared, training: tuple[Rule, int | None] | None) -> tuple[Rule, int | None]:
    return training or (part.rule if isinstance(part, SharedTable) and part.rule else PLACEHOLDER, None)


def _identity(of: Part | ModelContents, name: str = "") -> object:
    """A parameter is known by its tensor, and a buffer by its place, as modules often replace a buffer's tensor."""
    if isinstance(of, ModelContents):
        return id(of.parameters[name]) if name in of.parameters else of.attributes[name]
    return id(of.values) if isinstance(of, Shared) else of.attribute
