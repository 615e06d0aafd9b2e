"""The command line. Commands import what is slow to load inside their functions, so that `--help` is quick."""

import atexit
import gc
import sys
from typing import Annotated

import typer

import paramhub as ph
from paramhub._cli import export, predict, rollback, run, serve, show, train
from paramhub._cluster import signals

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("paramhub", version("paramhub"))
        raise typer.Exit


@app.callback()
def _paramhub(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Train models on a parameter server.

    \b
    Example:
      paramhub train clicks.csv --label clicked --out model
      paramhub predict model new.csv
    """


app.command()(train.demo)
app.command()(train.train)
app.command()(predict.predict)
app.command(cls=run.RunCommand, context_settings={"ignore_unknown_options": True})(run.run)
app.command()(serve.serve)
app.command()(serve.resize)
app.command()(show.status)
app.command()(show.inspect)
app.command()(export.export)
app.command()(rollback.rollback)


def main() -> None:
    """Runs a command. A user's mistake gives one message and no traceback. Typer handles Ctrl-C and closed pipes."""
    atexit.register(gc.freeze)  # Otherwise Python would spend a third of a second on collecting Numba's objects.
    try:
        with signals.raised_once():
            app(prog_name="paramhub")
    except (ValueError, OSError, ModuleNotFoundError, ph.Error) as error:
        sys.exit(f"Error: {_cause(error)}")


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
