"""`paramhub run`."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

import paramhub as ph
from paramhub._cli.options import Checkpoints, Engine, Servers, Sync, Workers, parse_sync

Plugins = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="Import this module's rules and functions. May be repeated."),
]
Replicas = Annotated[int, typer.Option(min=1, metavar="N", help="Replicas of each shard, counting the first.")]
CheckpointEvery = Annotated[int, typer.Option(min=1, metavar="N", help="Rounds between two checkpoints.")]


def run(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file that calls ph.connect().")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="For the script; after --, even options named here.")
    ] = None,
    workers: Workers = 2,
    servers: Servers = 1,
    sync: Sync = "bsp",
    engine: Engine = "local",
    restarts: Annotated[int, typer.Option(min=0, metavar="N", help="How often a worker that dies is restarted.")] = 0,
    replicas: Replicas = 1,
    checkpoints: Checkpoints = None,
    checkpoint_every: CheckpointEvery = 1000,
    plugin: Plugins = None,
) -> None:
    """Start a cluster, and run a script in each worker.

    \b
    Example:
      paramhub run --workers 4 --sync ssp:2 --checkpoints saved train.py --lr 0.1
    """
    from paramhub._cluster.jobs import run_script

    script.open("rb").close()  # A missing file is reported once here, and not by every worker.
    sys.path.insert(0, str(script.resolve().parent))  # As `python SCRIPT` does. Workers and servers inherit it.
    import_plugins(plugin)
    saving = ph.Checkpoints(checkpoints, checkpoint_every) if checkpoints else None
    with ph.Cluster(
        workers, servers, parse_sync(sync), engine=engine, replicas=replicas, checkpoints=saving
    ) as cluster:
        cluster.run(run_script, [str(script), *(args or ())], restarts=restarts)


def import_plugins(modules: list[str] | None) -> None:
    if modules:
        sys.path.append(str(Path.cwd()))
    for module in modules or ():
        try:
            importlib.import_module(module)
        except Exception as error:
            hint = "; give the module's name, as in an import statement" if module.endswith(".py") else ""
            raise ValueError(f"cannot import --plugin {module}: {type(error).__name__}: {error}{hint}") from None
