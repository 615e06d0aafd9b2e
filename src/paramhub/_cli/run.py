"""`paramhub run`."""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import paramhub as ph
from paramhub._cli.options import Engine, MemoryLimit, NoEncrypt, Servers, SpillDir, Sync, Workers, parse_sync

Plugins = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="Import this module's rules and functions. May be repeated."),
]
Replicas = Annotated[int, typer.Option(min=1, metavar="N", help="Replicas of each shard, counting the first.")]
CheckpointEvery = Annotated[int, typer.Option(min=1, metavar="N", help="Rounds between two checkpoints.")]
Checkpoints = Annotated[
    str | None, typer.Option(metavar="DIR|URL", help="Save progress here, and resume from it when run again.")
]
DeltaSeconds = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Also write the changes this often, for followers and a resume.")
]
InitFrom = Annotated[str | None, typer.Option(metavar="MODEL", help="Start from this saved model, unless resuming.")]
Metrics = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")]

# Scripts may have had options of these names before `run` did, so after the script's name they stay the script's.
_SCRIPTS_TOO = ("--delta-seconds", "--init-from", "--metrics", "--no-encrypt", "--memory-limit", "--spill-dir")
_FLAGS = ("--no-encrypt",)  # These take no value.
_HIDDEN = "\0"  # No argument can hold it, and what starts with it is no option.


class RunCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        script = 0
        while script < len(args) and args[script].startswith("--") and args[script] != "--":
            script += 1 if "=" in args[script] or args[script] in _FLAGS else 2
        following = [_HIDDEN * (each.partition("=")[0] in _SCRIPTS_TOO) + each for each in args[script:]]
        return super().parse_args(ctx, args[:script] + following)


def run(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file that calls ph.connect().")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="The script's arguments. All after -- go to the script.")
    ] = None,
    workers: Workers = 2,
    servers: Servers = 1,
    sync: Sync = "bsp",
    engine: Engine = "local",
    restarts: Annotated[int, typer.Option(min=0, metavar="N", help="How often a worker that dies is restarted.")] = 0,
    replicas: Replicas = 1,
    checkpoints: Checkpoints = None,
    checkpoint_every: CheckpointEvery = 1000,
    delta_seconds: DeltaSeconds = None,
    init_from: InitFrom = None,
    metrics: Metrics = None,
    plugin: Plugins = None,
    no_encrypt: NoEncrypt = False,
    memory_limit: MemoryLimit = None,
    spill_dir: SpillDir = None,
) -> None:
    """Start a cluster, and run a script in each worker.

    \b
    Example:
      paramhub run --workers 4 --sync ssp:2 --checkpoints saved train.py --lr 0.1

    Give --delta-seconds, --init-from, --metrics, --no-encrypt, --memory-limit and --spill-dir before SCRIPT; after it,
    they go to the script.
    """
    from paramhub._cluster.adapter import ClusterAdapter
    from paramhub._cluster.jobs import run_script

    script.open("rb").close()  # A missing file is reported once here, and not by every worker.
    sys.path.insert(0, str(script.resolve().parent))  # As `python SCRIPT` does. Workers and servers inherit it.
    import_plugins(plugin)
    saving = parse_checkpoints(checkpoints, checkpoint_every, delta_seconds)
    with ph.Cluster(
        workers,
        servers,
        parse_sync(sync),
        engine=engine,
        replicas=replicas,
        checkpoints=saving,
        metrics=metrics,
        encrypt=not no_encrypt,
        memory_limit=memory_limit,
        spill_dir=spill_dir,
    ) as cluster:
        if init_from is not None and not ClusterAdapter(cluster).resumed:
            cluster.load(init_from)
        argv = [str(script), *(each.removeprefix(_HIDDEN) for each in args or ())]
        on_terminal = bool(sys.stderr and sys.stderr.isatty())
        cluster.run(run_script, argv, restarts=restarts, progress=on_terminal)


def parse_checkpoints(path: str | None, every: int, delta_seconds: float | None) -> ph.Checkpoints | None:
    if path is None and delta_seconds is not None:
        raise ValueError("--delta-seconds needs --checkpoints, the folder to write the changes to")
    return None if path is None else ph.Checkpoints(path, every, delta_seconds=delta_seconds)


def import_plugins(modules: list[str] | None) -> None:
    if modules:
        sys.path.append(str(Path.cwd()))
    for module in modules or ():
        try:
            importlib.import_module(module)
        except Exception as error:
            hint = "; give the module's name, as in an import statement" if module.endswith(".py") else ""
            raise ValueError(f"cannot import --plugin {module}: {type(error).__name__}: {error}{hint}") from None
