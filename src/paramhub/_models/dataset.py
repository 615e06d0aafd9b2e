"""One pass over the files, which checks every row and leaves all that training needs to know about them."""

import errno
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paramhub._data.batch import Batch, regroup
from paramhub._data.labels import LabelCensus, Task, infer_task
from paramhub._data.reading import number_ids, read_file
from paramhub._data.schema import Schema
from paramhub._data.spill import BATCH_SIZE, Spill
from paramhub._models.progress import Meter, note
from paramhub._models.scaling import Moments
from paramhub._models.target import Spread, Target


@dataclass(frozen=True)
class Dataset:
    spill: Spill
    target: Target
    scaling: tuple[NDArray[np.int64], NDArray[np.float32]]
    features_per_row: float


def read_training(files: Sequence[Path], schema: Schema, task: Task | None, scratch: Path, seed: int) -> Dataset:
    censuses = [LabelCensus() for _ in files]
    moments, spread = Moments(None if schema.layout == "libsvm" else number_ids(schema)), Spread()
    absent = 0

    def measured() -> Iterator[Batch]:
        nonlocal absent
        for batch in regroup(_counted(files, censuses, schema), BATCH_SIZE):
            moments.add(batch)
            spread.add(batch.labels)
            absent += int(np.count_nonzero(np.isnan(batch.values)))
            yield batch

    spill = _spill(scratch / "training", measured(), seed)
    names = ", ".join(map(str, files))
    if not spill.rows:
        raise ValueError(f"{names}: no rows of data")
    if not spread.deviation:
        raise ValueError(f"{names}: every label is {spread.mean:.10g}, so there is nothing to learn")
    if (task or infer_task(censuses)) == "regression":
        target = Target("regression", spread.mean, spread.deviation)
        note(f"Task: regression on {spill.rows:,} rows, mean label {spread.mean:.4g}")
    else:
        for census in censuses:
            census.check_binary()
        positives = sum(census.positives for census in censuses)
        if not positives:
            raise ValueError(f"{names}: no label is positive, so there is nothing to learn")
        target = Target.binary(positives, spill.rows)
        note(f"Task: binary on {spill.rows:,} rows, {positives / spill.rows:.1%} of them positive")
    return Dataset(spill, target, moments.scaling(), (spill.entries - absent) / spill.rows)


def read_test(path: Path, schema: Schema, task: Task, scratch: Path) -> Spill:
    census = LabelCensus()
    spill = _spill(scratch / "test", regroup(_counted([path], [census], schema), BATCH_SIZE), seed=0)
    if not spill.rows:
        raise ValueError(f"{path}: no rows of data")
    if task == "binary":
        census.check_binary()
    return spill


def _spill(path: Path, batches: Iterator[Batch], seed: int) -> Spill:
    try:
        return Spill.write(path, batches, seed)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(f"no room for {path}, the shuffled copy of the data; set TMPDIR to a larger disk") from None


def _counted(files: Sequence[Path], censuses: Sequence[LabelCensus], schema: Schema) -> Iterator[Batch]:
    for path, census in zip(files, censuses, strict=True):
        with Meter(f"Reading {path.name}") as meter:
            for batch, where in read_file(path, schema, note, labelled=True):
                census.add(batch.labels, where)
                meter.show(census.rows)
                yield batch
        census.check_no_total()
        if not census.rows and len(files) > 1:
            note(f"{path} has no rows of data")
