"""`paramhub train` and `paramhub demo`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from paramhub._cli.options import Checkpoints, Engine, Servers, Sync, Workers, parse_sync

_DEMO = Path("paramhub-demo")
_HEADINGS = {"auc": "AUC", "rmse": "RMSE", "auc_undefined_because": "because"}


def _columns(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="A,B", help=text, show_default=False)
    return option


def train(
    files: Annotated[list[Path], typer.Argument(help="CSV, TSV, Parquet, libsvm or libffm; text may be gzipped.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the model and report.html go.")],
    label: Annotated[
        str | None, typer.Option(metavar="COL", help="The column to predict: a name, or a position from 0.")
    ] = None,
    model: Annotated[Literal["linear", "fm"], typer.Option(help="fm also learns from pairs of features.")] = "fm",
    task: Annotated[Literal["binary", "regression"] | None, typer.Option(help="[default: from the labels]")] = None,
    features: Annotated[list[str] | None, _columns("Learn from these columns alone.")] = None,
    ignore: Annotated[list[str] | None, _columns("Leave these columns out.")] = None,
    numeric: Annotated[list[str] | None, _columns("Read these as amounts. Whole numbers are ids otherwise.")] = None,
    ids: Annotated[list[str] | None, _columns("Read these as ids, though they look like amounts.")] = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Measure the finished model on this.")] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most passes; it stops when held-out rows gain no more.")
    ] = None,
    workers: Workers = 2,
    servers: Servers = 1,
    sync: Sync = "bsp",
    engine: Engine = "local",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="For shuffling and first values.")] = 0,
    checkpoints: Checkpoints = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")] = False,
) -> None:
    """Train a factorisation machine or a linear model on files.

    \b
    Example:
      paramhub train clicks.csv --label clicked --numeric price --out model
      paramhub train a9a.gz --model linear --test a9a.test.gz --out model
    """
    from paramhub._data.schema import ColumnChoice
    from paramhub._models import training

    job = training.Job(
        files,
        out,
        report=out / "report.html",
        columns=ColumnChoice(label, _names(features), _names(ignore), _names(numeric), _names(ids)),
        test=test,
        model=model,
        task=task,
        epochs=epochs,
        workers=workers,
        servers=servers,
        sync=parse_sync(sync),
        engine=engine,
        seed=seed,
        checkpoints=checkpoints,
    )
    figures, _ = training.train(job)
    print(json.dumps(figures) if as_json else _as_text(figures))


def demo(workers: Workers = 2, servers: Servers = 2, sync: Sync = "bsp", engine: Engine = "local") -> None:
    """Learn which flights from New York arrive late.

    Writes the data, the model and a report into ./paramhub-demo/.

    \b
    Example:
      paramhub demo --workers 4 --sync ssp:2
    """
    from paramhub._data.flights import write_flights
    from paramhub._data.schema import ColumnChoice
    from paramhub._models import training
    from paramhub._models.progress import note

    rows, test, model, report = (_DEMO / name for name in ("train.csv", "test.csv", "model", "report.html"))
    job = training.Job(
        [rows],
        model,
        report,
        ColumnChoice(label="late", ids=("flight", "hour")),
        test,
        workers=workers,
        servers=servers,
        sync=parse_sync(sync),
        engine=engine,
    )
    note(f"Writing the flights of 2013 to {rows} and {test}")
    _DEMO.mkdir(exist_ok=True)
    write_flights(rows, test)
    figures, stats = training.train(job)
    print(_as_text(figures), stats, f"Report: {report}\nNext:   paramhub predict {model} {test}", sep="\n\n")


def _names(given: list[str] | None) -> tuple[str, ...]:
    return tuple(name for listed in given or () for name in listed.split(",") if name.strip())


def _as_text(figures: Mapping[str, object]) -> str:
    lines = []
    for key, value in figures.items():
        shown = f"{value:,}" if isinstance(value, int) else f"{value:#.4g}" if isinstance(value, float) else value
        lines.append(f"{_HEADINGS.get(key, key.replace('_', ' ')):<21}{shown or 'undefined'}")
    return "\n".join(lines)
