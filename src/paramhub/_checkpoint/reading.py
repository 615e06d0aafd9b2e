"""Finds the newest state in a folder from the manifests alone: a checkpoint, and the chain of deltas after it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from msgspec import structs

from paramhub._checkpoint import layout, manifest, storage
from paramhub._checkpoint.manifest import MANIFEST
from paramhub._checkpoint.storage import join, naming, shown
from paramhub._checkpoint.threads import overlapped
from paramhub._core import limits
from paramhub._core.errors import CheckpointError
from paramhub._core.spec import EXACT, TableSpec
from paramhub._protocol.saved import Lineage, Model, SavedParameter, Source

Names = Iterable[str] | Mapping[str, str] | None
_Result = TypeVar("_Result")
_ATTEMPTS = 50


class BrokenChain(CheckpointError):
    """A delta begins at a state that the saves before it do not reach."""


class Save(NamedTuple):
    """A saved model, a checkpoint or a delta."""

    path: str
    model: Model


def read(path: str, names: Names = None, state: bool = True) -> tuple[Source, Model]:
    """What to read for the newest state at `path`, and that state's manifest, with its parameters as they will be."""
    return retrying(path, functools.partial(_read, path, renames(names), state))


def _read(path: str, names: dict[str, str] | None, state: bool) -> tuple[Source, Model]:
    if not (first := newest(path)):
        with naming(path, "read"):
            cause = f"it has no {MANIFEST}" if storage.at(path).exists(path) else "it does not exist"
        raise CheckpointError(f"{shown(path)} is no saved model: {cause}")
    source = Source(first.path, first.model.parts, names=names, state=state)
    if first.path != path and first.model.lineage:
        number, parts = _last_delta(path, after=first.model.lineage.deltas)
        source = structs.replace(source, root=path, last_delta=number, last_parts=parts)
    for save in chain(source):
        manifest.check_files(save.path, model := save.model)
    saved = [parameter.spec.name for parameter in model.parameters]
    for name in (names or {}).keys() - set(saved):
        raise KeyError(f"the saved model has no parameter {name!r}; it has {saved!r:.400}")
    lineage = model.lineage
    if lineage and source.root:
        lineage = Lineage(lineage.history, lineage.position, source.last_delta)
    parameters = [structs.replace(loaded, files=[], partial=False) for _, loaded in chosen(source, model)]
    return source, structs.replace(model, parameters=parameters, lineage=lineage)


def newest(path: str) -> Save | None:
    """The saved model at `path`, or else the newest finished checkpoint in it."""
    if model := manifest.read(path):
        if model.lineage and model.lineage.since_history:
            raise CheckpointError(f"{shown(path)} is a delta, which holds only changes; open its folder of checkpoints")
        return Save(path, model)
    for checkpoint in reversed(layout.checkpoints(path)):
        if model := manifest.read(checkpoint):
            return Save(checkpoint, model)
    return None


def chain(source: Source) -> Iterator[Save]:
    """The checkpoint, and then each delta that is to be applied to it."""
    model = manifest.read(source.path)
    if not model or model.parts != source.parts:
        raise CheckpointError(f"{shown(join(source.path, MANIFEST))} was replaced or removed while it was read")
    yield Save(source.path, model)
    if not (source.root and (state := model.lineage)):
        return
    numbers = range(state.deltas + 1, source.last_delta + 1)
    for number, delta in zip(numbers, overlapped(functools.partial(read_delta, source.root), numbers, 8), strict=True):
        if not delta:
            raise CheckpointError(
                f"{shown(join(layout.delta_path(source.root, number), MANIFEST))} is missing; to go on from the state "
                "before it, remove that delta and all later ones"
            )
        if number == source.last_delta and delta.model.parts != source.last_parts:
            raise CheckpointError(f"{shown(delta.path)} was replaced while it was read")
        if applies(delta, state):
            assert delta.model.lineage
            state = delta.model.lineage
            yield delta


def read_delta(root: str, number: int) -> Save | None:
    """The delta of this number, or None if it is not finished."""
    path = layout.delta_path(root, number)
    if not (model := manifest.read(path)):
        return None
    if not model.lineage or model.lineage.deltas != number:
        raise CheckpointError(f"{shown(join(path, MANIFEST))} is damaged: it does not belong to delta {number}")
    return Save(path, model)


def applies(delta: Save, state: Lineage) -> bool:
    """Whether a delta leads on from this state. It raises if changes between the two are missing.

    A delta holds whole rows and not differences, so it also applies to any state between its two ends. One of another
    history is passed over: it belongs to a checkpoint that was not finished, or that a later one has replaced.
    """
    step = delta.model.lineage
    assert step
    if step.history == state.history:
        if step.position <= state.position:
            return False
        if step.since_history != step.history or step.since <= state.position:
            return True
    elif step.since_history != state.history:
        return False
    elif step.since == state.position:
        return True
    raise BrokenChain(
        f"{shown(delta.path)} does not continue the checkpoint and the deltas before it; to resume from those, remove "
        "that delta and all later ones"
    )


def chosen(source: Source, model: Model) -> Iterator[tuple[SavedParameter, SavedParameter]]:
    """Each parameter that the source asks for: as it was saved, and as it is to be loaded."""
    for saved in model.parameters:
        if source.names is None or saved.spec.name in source.names:
            spec = structs.replace(saved.spec, name=source.names[saved.spec.name]) if source.names else saved.spec
            if source.dtype and isinstance(spec, TableSpec) and not saved.spec.name.endswith(EXACT):
                spec = structs.replace(spec, dtype=source.dtype)
            decays = isinstance(spec, TableSpec) and spec.decay is not None  # Its rows' stamps are rounds.
            if source.state:
                yield saved, structs.replace(saved, spec=spec)
            else:  # The count of rounds is part of the optimiser's state: Adam corrects its bias by it.
                yield saved, structs.replace(saved, spec=spec.values_only(), rounds=saved.rounds * decays)


def retrying(path: str, attempt: Callable[[], _Result]) -> _Result:
    """Reads again if a save or the pruning after it has taken files away from under the reader."""
    for _ in range(_ATTEMPTS - 1):
        before = _identity(path)
        try:
            return attempt()
        except CheckpointError:
            if _identity(path) == before:
                raise
    return attempt()


def _identity(path: str) -> str | None:
    found = newest(path)
    return found.model.parts if found else None


def _last_delta(root: str, after: int) -> tuple[int, str]:
    """The number and the parts of the last finished delta. They are written one at a time, so only one can follow."""
    last = max(layout.delta_numbers(root), default=0)
    if last > after and not layout.is_finished(layout.delta_path(root, last)):
        last -= 1
    delta = read_delta(root, last) if last > after else None
    return max(last, after), delta.model.parts if delta else ""


def renames(names: Names) -> dict[str, str] | None:
    """A user's `names`, checked, as a dict from saved name to new name."""
    if names is None:
        return None
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f"names must be a list of names, or a dict from saved name to new name, not {names!r:.80}")
    pairs = list(names.items()) if isinstance(names, Mapping) else [(name, name) for name in names]
    for name in (name for pair in pairs for name in pair):
        if not isinstance(name, str):
            raise TypeError(f"a parameter's name must be a string, not {name!r:.80}")
        if not 1 <= len(name) <= limits.NAME_LENGTH:
            raise ValueError(f"a parameter's name must have 1 to {limits.NAME_LENGTH:,} characters, not {len(name):,}")
    new_names = {str(old): str(new) for old, new in pairs}
    if len(set(new_names.values())) < len(new_names):
        raise ValueError(f"names gives two parameters the same new name: {new_names!r:.400}")
    return new_names
