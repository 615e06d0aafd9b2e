"""A saved model's manifest, whose replacement is the one moment at which a save takes effect."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta, Struct

from paramhub import _limits
from paramhub._errors import CheckpointError
from paramhub._messages.control import SavedParameter
from paramhub._spec import Count, TensorSpec

FORMAT, VERSION = "paramhub", 1
MANIFEST = "manifest.json"
_PARTS = re.compile(r"parts-[0-9a-f]{16}")
_CHECKPOINT = re.compile(r"round-([0-9]{9,})")


class Model(Struct, frozen=True):
    round: Count
    steps: list[Count]  # by rank
    shards: Annotated[int, Meta(ge=1)]
    parts: Annotated[str, Meta(pattern=rf"\A{_PARTS.pattern}\Z")]
    parameters: list[SavedParameter]

    def __post_init__(self) -> None:
        if len({parameter.spec.name for parameter in self.parameters}) < len(self.parameters):
            raise ValueError("two parameters have one name")
        for parameter in self.parameters:  # so that no reader sets aside more memory than the files hold
            spec, size = parameter.spec, sum(file.bytes for file in parameter.files)
            if isinstance(spec, TensorSpec):
                needed = spec.size + spec.state_before(spec.size)
            else:
                needed = sum(file.rows for file in parameter.files) * (spec.dim + spec.rule.state_width(spec.dim))
            if size < 4 * needed:
                raise ValueError(f"the files of {spec.name!r} are too small for it")


class _Head(Struct):
    format: str
    version: int


class _Manifest(_Head):
    xxh3: str
    model: msgspec.Raw


@contextlib.contextmanager
def naming(path: Path | str, verb: str) -> Iterator[None]:
    """Turns what goes wrong with a file into a `CheckpointError` that names it."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {verb} {error.filename or path}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None


def read(path: Path) -> tuple[Path, Model]:
    """The folder of a model's parts, and its manifest. Of a folder of checkpoints, it reads the newest."""
    with naming(path, "read"):
        if not (path / MANIFEST).exists():
            if not (found := checkpoints(path)):
                raise CheckpointError(
                    f"{path} is no saved model: " + (f"it has no {MANIFEST}" if path.exists() else "it does not exist")
                )
            path = found[-1]
    with naming(path / MANIFEST, "read"):
        if (path / MANIFEST).stat().st_size > _limits.HEADER_BYTES:
            raise ValueError(f"it is past the limit of {_limits.HEADER_BYTES:,} bytes")
        model = parse((path / MANIFEST).read_bytes(), path / MANIFEST)
    for file in (file for parameter in model.parameters for file in parameter.files):
        with naming(part := path / model.parts / file.name, "read"):
            if (size := part.stat().st_size) != file.bytes:
                raise ValueError(f"it has {size:,} bytes, not {file.bytes:,}")
    return path / model.parts, model


def parse(text: bytes, file: Path) -> Model:
    with naming(file, "read"):
        head = msgspec.json.decode(text, type=_Head)
        if head.format != FORMAT:
            raise CheckpointError(f"{file} is not paramhub's")
        if head.version != VERSION:
            raise CheckpointError(f"{file} has format version {head.version}, and this release reads up to {VERSION}")
        manifest = msgspec.json.decode(text, type=_Manifest)
        if _checksum(manifest.model) != manifest.xxh3:
            raise ValueError("its checksum does not match")
        return msgspec.json.decode(manifest.model, type=Model)


def _checksum(model: msgspec.Raw) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.format(bytes(model), indent=-1))  # white space does not count


def require_replaceable(path: Path) -> None:
    """Refuses a folder that holds anything but a saved model, or the remains of an interrupted save."""
    with naming(path, "save into"):
        if not path.exists() or all(_PARTS.fullmatch(entry.name) for entry in path.iterdir()):
            return
        with contextlib.suppress(FileNotFoundError), (path / MANIFEST).open("rb") as file:
            if re.match(rb'\s*\{\s*"format":\s*"paramhub"', file.read(64)):
                return
        if not any(_PARTS.fullmatch(entry.name) for entry in path.iterdir()):
            raise CheckpointError(f"cannot save into {path}: it is not empty, and holds no saved model")


def begin(path: Path) -> Path:
    """Makes the folder for a save's parts, beside those of the model that it will replace."""
    require_replaceable(path)
    parts = path / f"parts-{os.urandom(8).hex()}"
    with naming(path, "save into"):
        parts.mkdir(parents=True)
    return parts


def finish(parts: Path, model: Model) -> None:
    """Makes the save durable, puts it in place, and only then deletes the one before."""
    body = msgspec.Raw(msgspec.json.encode(model))
    text = msgspec.json.format(msgspec.json.encode(_Manifest(FORMAT, VERSION, _checksum(body), body)), indent=1)
    path = parts.parent
    try:
        with naming(path / MANIFEST, "write"):
            for file in (file for parameter in model.parameters for file in parameter.files):
                (parts / file.name).stat()  # fails if the servers do not share this folder
            write_durably(parts / MANIFEST, text)
            _sync(parts)
            _sync(path)
            (parts / MANIFEST).replace(path / MANIFEST)
    except CheckpointError:
        abandon(parts)
        raise
    with naming(path, "write"):
        _sync(path)
        _sync(path.parent)
    _delete_parts(path, but=parts.name)


def abandon(parts: Path) -> None:
    shutil.rmtree(parts, ignore_errors=True)
    with contextlib.suppress(OSError):
        parts.parent.rmdir()


def write_durably(file: Path, data: bytes) -> None:
    with file.open("xb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def checkpoint_path(folder: Path, round: int) -> Path:
    return folder / f"round-{round:09}"


def checkpoints(folder: Path) -> list[Path]:
    """The finished checkpoints in a folder, the oldest first."""
    return [path for path in _attempts(folder) if (path / MANIFEST).exists()]


def prune(folder: Path, keep: int) -> None:
    """Deletes all but the newest checkpoints, with the remains of older attempts, and nothing else."""
    kept, attempts = checkpoints(folder)[-keep:], _attempts(folder)
    for path in attempts[: attempts.index(kept[-1])]:
        if path not in kept:
            with contextlib.suppress(OSError, CheckpointError):
                require_replaceable(path)
                (path / MANIFEST).unlink(missing_ok=True)
                _delete_parts(path)
                path.rmdir()


def _attempts(folder: Path) -> list[Path]:
    numbered = {int(match[1]): path for path in folder.glob("round-*") if (match := _CHECKPOINT.fullmatch(path.name))}
    return [numbered[number] for number in sorted(numbered)]


def _delete_parts(path: Path, but: str = "") -> None:
    for entry in path.glob("parts-*"):
        if _PARTS.fullmatch(entry.name) and entry.name != but:
            shutil.rmtree(entry, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
