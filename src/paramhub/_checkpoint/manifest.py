"""The manifest of a saved model, a checkpoint or a delta. A save takes effect at the moment that it is replaced."""

import zlib

import msgspec
import xxhash
from msgspec import Struct, structs

from paramhub._checkpoint import storage
from paramhub._checkpoint.storage import join, naming, shown
from paramhub._core import limits
from paramhub._core.errors import CheckpointError
from paramhub._core.spec import TensorSpec
from paramhub._protocol.saved import Model, SavedParameter

FORMAT, VERSION = "paramhub", 3
MANIFEST = "manifest.json"


class _Head(Struct):
    format: str
    version: int


class _Manifest(_Head):
    xxh3: str
    model: msgspec.Raw


def encode(model: Model) -> bytes:
    fields = msgspec.to_builtins(model)
    for spec in (parameter["spec"] for parameter in fields["parameters"]):
        spec.pop("bits", None)  # It describes the wire, and the next job may choose another.
        for option in ("expire_after", "decay", "secure_range"):
            if spec.get(option) is None:
                spec.pop(option, None)
    body = msgspec.Raw(msgspec.json.encode(fields))
    text = msgspec.json.format(msgspec.json.encode(_Manifest(FORMAT, VERSION, _checksum(body), body)), indent=1)
    if len(text) > limits.HEADER_BYTES:  # No reader would open it.
        raise CheckpointError(f"the manifest would have {len(text):,} bytes; the limit is {limits.HEADER_BYTES:,}")
    return text


def parse(text: bytes, file: str) -> Model:
    with naming(file, "read"):
        head = msgspec.json.decode(text, type=_Head)
        if head.format != FORMAT:
            raise CheckpointError(f"{shown(file)} is not paramhub's")
        if not 1 <= head.version <= VERSION:
            raise CheckpointError(
                f"{shown(file)} has format version {head.version}, and this release reads up to {VERSION}"
            )
        manifest = msgspec.json.decode(text, type=_Manifest)
        if _checksum(manifest.model) != manifest.xxh3:
            raise ValueError("its checksum does not match")
        model = msgspec.json.decode(manifest.model, type=Model)
        if len({parameter.spec.name for parameter in model.parameters}) < len(model.parameters):
            raise ValueError("two parameters have one name")
        for parameter in model.parameters:
            _check_size(parameter)
        return model if head.version >= 3 else _placed_by_size(model)


def _placed_by_size(model: Model) -> Model:
    """Before version 3, a tensor's name chose the order of its shards. This gives its files today's shards."""

    def renumbered(saved: SavedParameter) -> SavedParameter:
        if not isinstance(saved.spec, TensorSpec):
            return saved
        shift = zlib.crc32(saved.spec.name.encode()) - saved.spec.turn
        files = [structs.replace(file, shard=(file.shard + shift) % model.shards) for file in saved.files]
        return structs.replace(saved, files=files)

    return structs.replace(model, parameters=list(map(renumbered, model.parameters)))


def read_text(path: str) -> bytes | None:
    with naming(file := join(path, MANIFEST), "read"):
        return storage.read_small(file, limits.HEADER_BYTES)


def read(path: str) -> Model | None:
    """The manifest in a folder, or None if no save there has taken effect."""
    text = read_text(path)
    return None if text is None else parse(text, join(path, MANIFEST))


def version_at(path: str) -> int:
    """The format version of the save in a folder."""
    with naming(join(path, MANIFEST), "read"):
        return msgspec.json.decode(read_text(path) or b"", type=_Head).version


def check_files(path: str, model: Model, verb: str = "read") -> None:
    """Raises unless every file that the manifest names is there, with its size."""
    folder = join(path, model.parts)
    with naming(folder, verb):
        sizes = storage.at(path).sizes(folder)
    for file in (file for parameter in model.parameters for file in parameter.files):
        if file.name not in sizes:
            raise CheckpointError(f"cannot {verb} {shown(join(folder, file.name))}: No such file or directory")
        if (size := sizes[file.name]) != file.bytes:
            raise CheckpointError(
                f"{shown(join(folder, file.name))} is damaged: it has {size:,} bytes, not {file.bytes:,}"
            )


def _check_size(parameter: SavedParameter) -> None:
    """A reader sets memory aside by the manifest's numbers, so they must not promise more than the files hold."""
    spec = parameter.spec
    if isinstance(spec, TensorSpec):
        needed = 0 if parameter.partial else 4 * (spec.size + spec.state_before(spec.size))
    elif spec.dtype == "int8":
        raise ValueError(f"{spec.name!r} has the dtype int8, which is never saved")
    else:
        row = spec.dim * (4 if spec.dtype == "float32" else 2) + 4 * spec.rule.state_width(spec.dim)
        needed = sum(file.rows for file in parameter.files) * row
    if sum(file.bytes for file in parameter.files) < needed:
        raise ValueError(f"the files of {spec.name!r} are too small for it")


def _checksum(model: msgspec.Raw) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.format(bytes(model), indent=-1))  # White space does not count.
