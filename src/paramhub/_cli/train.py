"""`paramhub train` and `paramhub demo`."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from paramhub._cli.options import (
    Checkpoints,
    Engine,
    MemoryLimit,
    NoEncrypt,
    Servers,
    SpillDir,
    Sync,
    Workers,
    parse_sync,
)
from paramhub._cli.predict import Decimal, Encoding, MultiSeparator, Separator

_DEMO = Path("paramhub-demo")
_HEADINGS = {"auc": "AUC", "rmse": "RMSE", "auc_undefined_because": "because"}


def _columns(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="A,B", help=text, show_default=False)
    return option


def train(
    files: Annotated[
        list[Path],
        typer.Argument(help="CSV, Parquet, JSON lines, libsvm or libffm; folders of them; - for standard input."),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where the model and report.html go.")],
    label: Annotated[
        str | None, typer.Option(metavar="COL", help="The column to predict: a name, or a position from 0.")
    ] = None,
    model: Annotated[
        Literal["linear", "fm"] | None, typer.Option(help="fm is a factorisation machine. [default: fm]")
    ] = None,
    task: Annotated[
        Literal["binary", "regression"] | None, typer.Option(help="The kind of label. [default: from the labels]")
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The positive class. [default: the later in sort order]")
    ] = None,
    features: Annotated[list[str] | None, _columns("Use only these columns.")] = None,
    ignore: Annotated[list[str] | None, _columns("Leave these columns out.")] = None,
    numeric: Annotated[list[str] | None, _columns("Columns to read as numbers, not as ids.")] = None,
    ids: Annotated[list[str] | None, _columns("Columns to read as ids, not as numbers.")] = None,
    multi: Annotated[list[str] | None, _columns("Columns with several ids in a cell, such as a|b|c.")] = None,
    weight: Annotated[str | None, typer.Option(metavar="COL", help="The column of sample weights.")] = None,
    separator: Separator = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    multi_separator: MultiSeparator = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Evaluate the finished model on this file.")] = None,
    validation: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The held-out rows for early stopping. [default: a random share]"),
    ] = None,
    init_from: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Go on from this model, with its columns and optimiser state.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most passes over the data. It may stop early.")
    ] = None,
    lr: Annotated[
        float | None, typer.Option(metavar="X", help="Adagrad's learning rate. [default: from the data]")
    ] = None,
    l2: Annotated[float | None, typer.Option(metavar="X", help="The L2 penalty. [default: from the data]")] = None,
    factors: Annotated[
        int | None, typer.Option(metavar="N", help="The length of an fm's vectors. [default: 16]")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Rows in a step, over all workers. [default: from the data]")
    ] = None,
    workers: Workers = 2,
    servers: Servers = 1,
    sync: Sync = "bsp",
    engine: Engine = "local",
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="The seed for shuffling and initial values.")
    ] = 0,
    checkpoints: Checkpoints = None,
    no_encrypt: NoEncrypt = False,
    memory_limit: MemoryLimit = None,
    spill_dir: SpillDir = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")] = False,
) -> None:
    """Train a factorisation machine or a linear model on files.

    \b
    Example:
      paramhub train clicks.csv --label clicked --out model
      paramhub train a9a.gz --model linear --test a9a.test.gz --out model
    """
    options = dict(locals())  # all but three are the keywords of `tabular.train`
    from paramhub import tabular

    del options["files"], options["as_json"], options["no_encrypt"]
    for name in ("features", "ignore", "numeric", "ids", "multi"):
        options[name] = [column for listed in options[name] or () for column in listed.split(",") if column.strip()]
    results = tabular.train(files, encrypt=not no_encrypt, **options).results
    print(json.dumps(results) if as_json else _as_text(results))


def demo(workers: Workers = 2, servers: Servers = 2, sync: Sync = "bsp", engine: Engine = "local") -> None:
    """Learn which flights from New York arrive late.

    Writes the data, the model and a report into ./paramhub-demo/. The flights come with the
    extra [demo]; without it they are made up.

    \b
    Example:
      paramhub demo --workers 4 --sync ssp:2
    """
    from paramhub import tabular
    from paramhub.tabular._data.flights import write_flights
    from paramhub.tabular._models.progress import note

    rows, test, folder, report = (_DEMO / name for name in ("train.csv", "test.csv", "model", "report.html"))
    mode = parse_sync(sync)
    _DEMO.mkdir(exist_ok=True)
    write_flights(rows, test, note)
    model = tabular.train(
        rows,
        label="late",
        test=test,
        out=folder,
        workers=workers,
        servers=servers,
        sync=mode,
        engine=engine,
    )
    shutil.copyfile(folder / "report.html", report)
    print(
        _as_text(model.results), model.stats, f"Report: {report}\nNext:   paramhub predict {folder} {test}", sep="\n\n"
    )


def _as_text(figures: Mapping[str, object]) -> str:
    lines = []
    for key, value in figures.items():
        shown = f"{value:,}" if isinstance(value, int) else f"{value:#.4g}" if isinstance(value, float) else value
        lines.append(f"{_HEADINGS.get(key, key.replace('_', ' ')):<21}{shown or 'undefined'}")
    return "\n".join(lines)
