"""Options that several commands share."""

from typing import Annotated, Literal

import typer

from paramhub.tabular._models.options import parse_sync as parse_sync

Workers = Annotated[int, typer.Option(min=1, metavar="N", help="Worker processes.")]
Servers = Annotated[int, typer.Option(min=1, metavar="N", help="Server processes.")]
Sync = Annotated[
    str, typer.Option(metavar="bsp|asp|ssp:N", help="How workers wait for each other; N is the staleness.")
]
Engine = Annotated[Literal["local", "ray", "spark"], typer.Option(help="What starts the processes.")]
Checkpoints = Annotated[
    str | None, typer.Option(metavar="DIR", help="Save progress here, and resume from it when run again.")
]
NoEncrypt = Annotated[
    bool, typer.Option("--no-encrypt", help="Send the model between hosts in the clear, which takes less CPU time.")
]
MemoryLimit = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="What each server may use for parameters, as in 8GB. [default: what it can get]"),
]
SpillDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="Past the memory limit, cold rows move here, on each server's disk.")
]
