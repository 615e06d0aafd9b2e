"""`paramhub status` and `paramhub inspect`."""

import json
from typing import Annotated, Any

import typer

from paramhub._cli.serve import TlsCa, TokenFile, read_token
from paramhub._core.text import columns, printable

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def status(
    address: Annotated[
        str | None, typer.Argument(metavar="ADDRESS", help="HOST:PORT. [default: PARAMHUB_ADDRESS]")
    ] = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for an answer.")] = 10,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it, on standard error, until Ctrl-C.")] = False,
) -> None:
    """Show a live cluster's progress, processes and tables.

    \b
    Example:
      paramhub status 10.0.0.1:7400 --token-file token
    """
    from paramhub._cli import live
    from paramhub._transport.endpoint import Endpoint

    endpoint = Endpoint.given(address, read_token(token_file), tls_ca, timeout)
    (live.watch if watch else live.show)(endpoint, as_json)


def inspect(
    path: Annotated[str, typer.Argument(metavar="DIR", help="A saved model or a folder of checkpoints, or its URL.")],
    as_json: AsJson = False,
) -> None:
    """Show a saved model's tables and tensors, from its manifests.

    \b
    Example:
      paramhub inspect model
    """
    from paramhub._checkpoint import folder, manifest, reading
    from paramhub._core.spec import TensorSpec

    path = folder.absolute(path)

    def read() -> tuple[list[reading.Save], int]:
        source = folder.read(path)[0]
        return list(reading.chain(source)), manifest.version_at(source.path)

    saves, version = reading.retrying(path, read)
    first, *deltas = saves
    # Only the files of a delta tell which of its rows are new, so the sizes are those of the last whole save.
    whole = {each.spec.name: each.files for save in saves for each in save.model.parameters if not each.partial}
    model, shown = saves[-1].model, folder.shown(first.path)
    parameters: list[dict[str, Any]] = []
    for spec in (saved.spec for saved in model.parameters):
        files = whole.get(spec.name, [])
        rows, size = sum(file.rows for file in files), sum(file.bytes for file in files)
        kind, shape = ("tensor", spec.shape) if isinstance(spec, TensorSpec) else ("table", (rows, spec.dim))
        parameters.append({"name": spec.name, "kind": kind, "shape": shape, "bytes": size, "rule": str(spec.rule)})
    if as_json:
        summary = {"path": shown, "round": model.round, "steps": model.steps, "parameters": parameters}
        print(json.dumps(summary | {"deltas": len(deltas)} if deltas else summary))
        return
    print(f"{printable(shown)}: round {first.model.round:,}, format version {version}")
    if deltas:
        print(f"{len(deltas):,} delta(s) lead on to round {model.round:,}; the sizes leave their changes out")
    print()
    for each in parameters:
        each.update(shape=" x ".join(f"{size:,}" for size in each["shape"]) or "scalar", bytes=f"{each['bytes']:,}")
    print(columns(("name", "kind", "shape", "bytes", "rule"), [tuple(each.values()) for each in parameters]))
