"""`paramhub status` and `paramhub inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from paramhub._cli.serve import TlsCa, TokenFile, read_token
from paramhub._models.progress import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def status(
    address: Annotated[
        str | None, typer.Argument(metavar="ADDRESS", help="HOST:PORT. [default: PARAMHUB_ADDRESS]")
    ] = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for an answer.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show a live cluster's round, servers and workers.

    \b
    Example:
      paramhub status 10.0.0.1:7400 --token-file token
    """
    from msgspec import structs

    from paramhub._messages import control
    from paramhub._wire.membership import Endpoint, call_once

    endpoint = Endpoint.given(address, read_token(token_file), tls_ca, timeout)
    current = call_once(endpoint, control.GetStatus(), control.Status)
    roles = {"server": current.servers, "worker": current.workers}
    if as_json:
        print(
            json.dumps({"round": current.round} | {f"{role}s": [*map(structs.asdict, roles[role])] for role in roles})
        )
        return
    rows = [
        (f"{role} {index}", "alive" if each.alive else "gone" if each.pid else "not joined", each.host, each.pid)
        for role, processes in roles.items()
        for index, each in enumerate(processes)
    ]
    print(f"round {current.round:,}\n")
    _print_table(("process", "state", "host", "pid"), rows)


def inspect(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A saved model, or a folder of checkpoints.")],
    as_json: AsJson = False,
) -> None:
    """Show a saved model's tables and tensors, from its manifest.

    \b
    Example:
      paramhub inspect model
    """
    from paramhub._checkpoint import manifest
    from paramhub._spec import TensorSpec

    parts, model = manifest.read(folder)
    parameters: list[dict[str, Any]] = []
    for saved in model.parameters:
        spec, rows = saved.spec, sum(file.rows for file in saved.files)
        kind, shape = ("tensor", spec.shape) if isinstance(spec, TensorSpec) else ("table", (rows, spec.dim))
        size = sum(file.bytes for file in saved.files)
        parameters.append({"name": spec.name, "kind": kind, "shape": shape, "bytes": size, "rule": str(spec.rule)})
    if as_json:
        summary = {"path": str(parts.parent), "round": model.round, "steps": model.steps, "parameters": parameters}
        print(json.dumps(summary))
        return
    print(f"{printable(parts.parent)}: round {model.round:,}, format version {manifest.VERSION}\n")
    for each in parameters:
        each.update(shape=" x ".join(f"{size:,}" for size in each["shape"]) or "scalar", bytes=f"{each['bytes']:,}")
    _print_table(("name", "kind", "shape", "bytes", "rule"), [tuple(each.values()) for each in parameters])


def _print_table(headings: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
    cells = [[printable("" if cell is None else cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
