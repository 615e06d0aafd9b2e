"""Options that several commands share."""

from typing import Annotated, Literal

import typer

from paramhub.tabular._models.options import parse_sync as parse_sync

Workers = Annotated[int, typer.Option(min=1, metavar="N", help="The number of worker processes.")]
Servers = Annotated[int, typer.Option(min=1, metavar="N", help="The number of server processes.")]
Sync = Annotated[
    str, typer.Option(metavar="bsp|asp|ssp:N", help="How workers wait for each other; N is the staleness.")
]
Engine = Annotated[Literal["local", "ray", "spark"], typer.Option(help="The engine that starts the processes.")]
Checkpoints = Annotated[
    str | None, typer.Option(metavar="DIR", help="Save progress here, and resume from it when run again.")
]
NoEncrypt = Annotated[
    bool, typer.Option("--no-encrypt", help="Send the model between hosts in the clear, which takes less CPU time.")
]
MemoryLimit = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The memory for parameters on each server, such as 8GB. [default: all]"),
]
SpillDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="Past the memory limit, cold rows move here, on each server's disk.")
]
