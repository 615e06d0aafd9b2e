"""`train`, `load` and `Model`, which `paramhub.tabular` exports."""

import os
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import paramhub as ph
from paramhub._core.settings import MemorySettings
from paramhub.tabular._data.schema import ColumnChoice
from paramhub.tabular._data.scratch import Scratch
from paramhub.tabular._data.sources import parts_of
from paramhub.tabular._data.table import Dialect
from paramhub.tabular._models import training
from paramhub.tabular._models.folder import Folder
from paramhub.tabular._models.options import Learning, Running, parse_sync
from paramhub.tabular._models.progress import note
from paramhub.tabular._models.saved import REPORT, SavedModel

_Path = str | os.PathLike[str]
_Columns = str | int | Iterable[str | int] | None


class Model:
    """A trained model, from `train` or `load`.

    Attributes:
        results: After `train`, what `paramhub train --json` prints.
        stats: After `train`, the statistics of the run.
    """

    def __init__(self, folder: Folder, scratch: Scratch | None = None) -> None:
        self.results: dict[str, Any] = {}
        self.stats: ph.Stats | None = None
        self._saved = SavedModel(folder)
        self._scratch = scratch  # holds the folder of a model that was trained without `out`

    def predict(
        self,
        data: Any,
        *,
        separator: str | None = None,
        encoding: str | None = None,
        decimal: Literal[".", ","] | None = None,
        multi_separator: str | None = None,
    ) -> NDArray[np.float64]:
        """Scores rows. The options for text files default to those of training.

        Args:
            data: As for `train`. It needs no label.
            separator: The mark between cells.
            encoding: The encoding of text files.
            decimal: The decimal mark.
            multi_separator: The mark between the ids in one cell.

        Returns:
            One probability or value for each row, in order.
        """
        dialect = Dialect.given(separator, encoding, decimal, multi_separator)
        return np.concatenate([np.empty(0), *self._saved.predict_all(data, dialect)])

    def save(self, path: _Path) -> None:
        """Writes the folder that `load` and `paramhub predict` read.

        Args:
            path: A folder or URL. A model that is there is replaced.
        """
        saved, folder = self._saved, Folder(path)
        saved.check_unchanged()
        if folder.path == saved.folder.path:
            return
        with ph.Cluster(workers=1) as cluster:  # its save happens at once or not at all, unlike a copy of the files
            cluster.load(saved.folder.path)
            cluster.save(folder.path)
        saved.description.write(folder)
        if report := saved.folder.read(REPORT):
            folder.write(REPORT, report)

    def __repr__(self) -> str:
        description = self._saved.description
        return f"<{description.model} model, {description.target.task}, of {description.input.label or 'label'!r}>"


def load(path: _Path) -> Model:
    """Opens a trained model of this or any earlier release. It needs no cluster.

    Args:
        path: The folder or URL that `Model.save` or `paramhub train --out` wrote.

    Returns:
        The model.
    """
    return Model(Folder(path))


def train(
    data: Any,
    *,
    label: str | int | None = None,
    out: _Path | None = None,
    model: Literal["linear", "fm"] | None = None,
    task: Literal["binary", "regression"] | None = None,
    positive: str | float | None = None,
    features: _Columns = None,
    ignore: _Columns = None,
    numeric: _Columns = None,
    ids: _Columns = None,
    multi: _Columns = None,
    weight: str | int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    multi_separator: str | None = None,
    test: Any = None,
    validation: Any = None,
    init_from: _Path | Model | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    l2: float | None = None,
    factors: int | None = None,
    batch_size: int | None = None,
    workers: int = 2,
    servers: int = 1,
    sync: "str | ph.BSP | ph.SSP | ph.ASP" = "bsp",
    engine: "Literal['local', 'ray', 'spark'] | ph.Ray" = "local",
    seed: int = 0,
    checkpoints: _Path | None = None,
    encrypt: bool = True,
    memory_limit: int | str | None = None,
    spill_dir: "str | os.PathLike[str] | None" = None,
) -> Model:
    """Trains a factorisation machine or a linear model, on a cluster of its own. Progress goes to standard error.

    A column is given by its name, or by its position from 0. Several are given in a list, or as one text such as "a,b".

    Args:
        data: The path of a file or folder; a pandas, Polars or Arrow table; or a list of these.
        label: The column to predict.
        out: A folder or URL to save the model in.
        model: "fm", the default, which also learns from pairs of features, or "linear".
        task: "binary" or "regression". By default, the labels decide.
        positive: The positive class. By default, the later in sort order.
        features: The only columns to learn from.
        ignore: Columns to leave out.
        numeric: Columns to read as amounts, and never as ids.
        ids: Columns to read as ids, and never as amounts.
        multi: Columns with several ids in a cell.
        weight: The column of sample weights.
        separator: The mark between cells, if it is not a comma, semicolon, tab or bar.
        encoding: The encoding of text files, if it is not UTF-8.
        decimal: The decimal mark.
        multi_separator: The mark between the ids in one cell. By default, a bar.
        test: Data on which to measure the finished model.
        validation: Data that tells when to stop. By default, a random share of the rows.
        init_from: A saved model to go on from, with its columns and its optimiser's state.
        epochs: The most passes over the data.
        lr: Adagrad's learning rate. By default, the data decides.
        l2: The L2 penalty. By default, the data decides.
        factors: The factors of each feature. By default, 16.
        batch_size: The rows in a step, over all workers. By default, the data decides.
        workers: As for `Cluster`.
        servers: As for `Cluster`.
        sync: "bsp", "asp" or "ssp:N".
        engine: As for `Cluster`.
        seed: For shuffling, and for the first values.
        checkpoints: A folder in which progress is saved, and from which the same call resumes.
        encrypt: As for `Cluster`.
        memory_limit: As for `Cluster`.
        spill_dir: As for `Cluster`.

    Returns:
        The model.

    Raises:
        ValueError: The data cannot be used. The message names the row.
    """
    dialect = Dialect.given(separator, encoding, decimal, multi_separator)
    columns = ColumnChoice(
        _text(label),
        _names(features),
        _names(ignore),
        _names(numeric),
        _names(ids),
        _names(multi),
        _text(weight),
        dialect,
    )
    learning = Learning(model, task, _text(positive), epochs, lr, l2, factors, batch_size)
    saves = None if checkpoints is None else Folder(checkpoints)
    mode = parse_sync(sync) if isinstance(sync, str) else sync
    running = Running(workers, servers, mode, engine, seed, saves, encrypt, MemorySettings.of(memory_limit, spill_dir))
    parts = parts_of(data, note)
    tests, validations = ([] if given is None else parts_of(given, note) for given in (test, validation))
    earlier = None if init_from is None else (init_from if isinstance(init_from, Model) else load(init_from))._saved
    scratch = Scratch() if out is None else None
    folder = Folder(scratch.path / "model" if scratch else out or "")

    outcome = training.train(training.Job(parts, tests, validations, folder, columns, learning, running, earlier))
    start = "the linear start (no epoch beat it by more than chance)"
    kept = f"the model of epoch {outcome.kept_epoch}" if outcome.kept_epoch else start
    note(f"Kept {kept}" if scratch else f"Saved {kept} in {folder}, and the report in {folder}/{REPORT}")
    trained = Model(folder, scratch)
    trained.results, trained.stats = outcome.results, outcome.stats
    return trained


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _names(columns: _Columns) -> tuple[str, ...]:
    if isinstance(columns, str):
        return tuple(name for name in columns.split(",") if name.strip())
    return () if columns is None else tuple(map(str, columns if isinstance(columns, Iterable) else [columns]))
