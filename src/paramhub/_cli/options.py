"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

import paramhub as ph

Workers = Annotated[int, typer.Option(min=1, metavar="N", help="Worker processes.")]
Servers = Annotated[int, typer.Option(min=1, metavar="N", help="Server processes.")]
Sync = Annotated[
    str, typer.Option(metavar="bsp|asp|ssp:N", help="How workers wait for each other; N is the staleness.")
]
Engine = Annotated[Literal["local", "ray", "spark"], typer.Option(help="What starts the processes.")]
Checkpoints = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Save progress here, and resume from it when run again.")
]


def parse_sync(text: str) -> "ph.BSP | ph.SSP | ph.ASP":
    """The sync mode that a `--sync` value names."""
    mode = text.lower()
    if staleness := re.fullmatch(r"ssp:([0-9]+)", mode):
        return ph.SSP(staleness=int(staleness[1]))
    if mode not in ("bsp", "asp"):
        raise ValueError(f"--sync must be bsp, asp or ssp:N with a staleness N such as 2, not {text!r}")
    return ph.BSP() if mode == "bsp" else ph.ASP()
