"""From files and frames to a saved model, its report and its quality: the driver's side of training."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

import paramhub as ph
from paramhub.tabular._data.batch import Batch
from paramhub.tabular._data.labels import LabelReader
from paramhub.tabular._data.reading import Reader, inferred
from paramhub.tabular._data.schema import ColumnChoice, Schema
from paramhub.tabular._data.scratch import Scratch
from paramhub.tabular._data.sources import STANDARD_INPUT, Part
from paramhub.tabular._data.spill import Spill
from paramhub.tabular._models import continuing, quality, start, worker
from paramhub.tabular._models.dataset import Dataset, read_held_out, read_training
from paramhub.tabular._models.features import Features, Number, TableFeatures
from paramhub.tabular._models.folder import Folder
from paramhub.tabular._models.numbers import choose_numbers
from paramhub.tabular._models.oddities import UnknownIds
from paramhub.tabular._models.options import Learning, Running
from paramhub.tabular._models.plan import Plan, hold_out
from paramhub.tabular._models.progress import note
from paramhub.tabular._models.saved import REPORT, VERSION, Description, SavedModel
from paramhub.tabular._models.scaling import LibsvmFeatures, scaling_in, scaling_of_columns
from paramhub.tabular._models.target import Doubles

Results = dict[str, str | int | float | None]

_SAMPLE_ROWS, _MOST_SAMPLED = 50_000, 2_000_000


@dataclass(frozen=True)
class Job:
    data: Sequence[Part]
    test: Sequence[Part]
    validation: Sequence[Part]
    out: Folder
    columns: ColumnChoice
    learning: Learning
    running: Running
    init_from: SavedModel | None


@dataclass(frozen=True)
class Outcome:
    results: Results
    stats: ph.Stats
    kept_epoch: int


def train(job: Job) -> Outcome:
    """Every file is read and checked before anything is trained or written."""
    _check_paths(job)
    learning = continuing.learning_of(job.init_from, job.learning) if job.init_from else job.learning
    with contextlib.closing(Scratch()) as scratch:
        reader, data = _read(job, learning, scratch.path / "training")
        held_out = test = None
        if job.validation:
            validator = reader._replace(weights="optional")
            held_out = read_held_out(job.validation, validator, data.target, scratch.path / "validation")
        if job.test:
            test = read_held_out(job.test, reader._replace(weights="ignored"), data.target, scratch.path / "test")
        plan, inputs, amounts = _prepare(job, learning, reader.schema, data, held_out)
        description = Description(VERSION, "fm" if plan.factor_count else "linear", data.target, reader.schema, amounts)
        job.out.make()
        with _cluster(job, data, plan, description) as cluster:
            if job.init_from:
                continuing.load(job.init_from, cluster, worker.learning_prefix(plan))
            work = cluster.run(worker.train, plan, inputs)
            cluster.save(job.out.path)
            description.write(job.out)
            stats = cluster.stats()
        stats.to_html(scratch.path / REPORT)
        job.out.write(REPORT, (scratch.path / REPORT).read_bytes())
        results: Results = {
            "task": data.target.task,
            "rows": data.rows,
            "epochs": work[0].epochs,
            "examples_per_second": round(sum(done.examples for done in work) / max(done.seconds for done in work)),
        }
        if data.target.classes:
            results["positive"] = data.target.classes[1]
        if test is not None:
            results |= _test(SavedModel(job.out), test)
    return Outcome(results, stats, work[0].kept_epoch)


def _check_paths(job: Job) -> None:
    checkpoints = job.running.checkpoints
    try:
        present = job.out.names()
    except NotADirectoryError:
        raise ValueError(f"--out {job.out} is a file, not a folder") from None
    if present and "manifest.json" not in present:
        raise ValueError(f"--out {job.out} holds files that are no saved model; give a new or an empty folder")
    if checkpoints and job.out.holds(checkpoints):
        raise ValueError(f"--checkpoints {checkpoints} must lie outside --out {job.out}")
    if [part for part in (*job.data, *job.validation, *job.test) if isinstance(part, Path)].count(STANDARD_INPUT) > 1:
        raise ValueError("standard input can be read only once, but - is given twice")
    if "model.json" in present and not job.init_from:
        note(f"The model in {job.out} will be replaced. To go on from it instead, add --init-from {job.out}")


def _read(job: Job, learning: Learning, to: Path) -> tuple[Reader, Dataset]:
    seed, dialect = job.running.seed, job.columns.dialect
    if job.init_from:
        target, schema = job.init_from.description.target, continuing.schema_of(job.init_from, job.columns)
        reader = Reader(schema, note, LabelReader.of_classes(target.classes), "required", dialect)
        return reader, read_training(
            [(part, reader.read(part)) for part in job.data], reader, learning, target, to, seed
        )
    with inferred(job.data, job.columns, note) as (schema, first, source):
        reader = Reader(schema, note, LabelReader(() if learning.task == "regression" else None), "required", dialect)
        parts = [(job.data[first], reader.read_open(source))]
        parts += [(part, reader.read(part)) for part in job.data[first + 1 :]]
        return reader, read_training(parts, reader, learning, None, to, seed)


def _prepare(
    job: Job, learning: Learning, schema: Schema, data: Dataset, validation: Spill | None
) -> tuple[Plan, worker.Inputs, dict[str, Number]]:
    """Chooses the features, the weights to start from and the steps. The last result is `Description.amounts`."""
    training, held_out = (data.spill, validation) if validation else hold_out(data.spill, learning)
    samples, kinds = _samples(training, job.running.seed), schema.single_columns
    sample, columns, numbers = next(samples), list(kinds), {}
    is_small = sample.rows == training.rows
    if schema.layout == "libsvm":
        width = data.spill.entries / data.spill.rows
        scaling = scaling_in(job.init_from.tables.get("scaling")) if job.init_from else data.scaling
        features: Features = LibsvmFeatures(scaling)
        gains_from_start = is_small and len(sample.distinct()[0]) <= start.MOST_FEATURES
    else:
        numbers = job.init_from.numbers if job.init_from else choose_numbers(sample, kinds, training.rows)
        _tell_of_whole_numbers(schema, numbers)
        scaling = scaling_of_columns({name: numbers[name] for name in columns if kinds[name] == "numbers"})
        features = TableFeatures(columns, numbers)
        width = len(features.encode(sample).ids) / sample.rows
        gains_from_start = is_small or bool(numbers)  # gradient steps alone do well on many rows of ids
    linear = None
    if gains_from_start and not (job.init_from or learning.sets_steps):
        # With nothing held out, the last epoch is kept, so a better start would be lost.
        others = samples if held_out else ()
        linear = start.solve(sample, others, None if validation else held_out, features, columns, numbers, data.target)
    if held_out and not validation:
        note(f"Holding out {held_out.rows:,} of the rows, to tell when to stop")
    plan = Plan.make(training, held_out, data.target, width, learning, job.running.workers, job.running.seed)
    amounts = {name: number for name, number in numbers.items() if schema.columns.get(name) == "both"}
    return plan, worker.Inputs(features, scaling, linear, data.mean_weight), amounts


def _samples(spill: Spill, seed: int) -> Iterator[Batch]:
    """Random samples that share no row, until they hold all rows or `_MOST_SAMPLED`."""
    blocks = spill.blocks()
    for block in map(Spill.load, blocks[: math.ceil(len(blocks) * _MOST_SAMPLED / spill.rows)]):
        order = np.random.default_rng(seed).permutation(block.rows)
        yield block.take(order[:_SAMPLE_ROWS])
        if block.rows > _SAMPLE_ROWS:
            yield block.take(order[_SAMPLE_ROWS:])


def _tell_of_whole_numbers(schema: Schema, numbers: dict[str, Number]) -> None:
    uses: dict[str, list[str]] = {}
    for name in (name for name, kind in schema.columns.items() if kind == "both"):
        use = "ids" if name not in numbers else "both ids and amounts" if numbers[name].ids else "amounts"
        uses.setdefault(use, []).append(name)
    for use, names in sorted(uses.items()):
        note(f"Whole numbers used as {use}: {', '.join(names)}")


def _cluster(job: Job, data: Dataset, plan: Plan, description: Description) -> ph.Cluster:
    running, checkpoints = job.running, None
    if root := running.checkpoints:
        # The folder is named after all that decides a step, so that no other job resumes from it.
        held_out = plan.held_out and plan.held_out.checksum
        settings = [description, plan.seed, running.workers, plan.steps_an_epoch, plan.factor_count, held_out]
        settings += [plan.weights, plan.factors, job.init_from and job.init_from.manifest]
        name = f"job-{xxhash.xxh3_64_hexdigest(data.spill.checksum + repr(settings).encode())}"
        if name not in (jobs := [known for known in root.names() if known.startswith("job-")]) and jobs:
            note(f"The checkpoints in {root} are of other data or settings: starting afresh beside them")
        checkpoints = ph.Checkpoints(root.join(name), every=min(max(plan.steps_an_epoch, 100), 1000))
    return ph.Cluster(
        running.workers,
        running.servers,
        running.sync,
        engine=running.engine,
        seed=running.seed,
        balance_check=None,  # the ids are hashes, so they are spread evenly
        checkpoints=checkpoints,
        encrypt=running.encrypt,
        memory_limit=running.memory.limit,
        spill_dir=running.memory.spill_dir,
    )


def _test(model: SavedModel, test: Spill) -> Results:
    target = model.description.target
    unknown = UnknownIds(model.description.input, model.parameters.weights, model.numbers)

    def predict(batch: Batch) -> Doubles:
        unknown.add(batch)
        return model.predict(batch)

    scored = quality.Scored.of(test, predict)
    for warning in unknown.warnings():
        note(f"In the test file, {warning}")
    if target.task == "regression":
        return {"test_rows": test.rows, "rmse": scored.loss(target)}
    auc = quality.auc(scored.truth, scored.predictions)
    results: Results = {"test_rows": test.rows, "auc": auc, "logloss": scored.loss(target)}
    if auc is None:
        reason = f"the test file has only one class: every label is {'positive' if scored.truth[0] else 'negative'}"
        note(f"AUC is undefined, because {reason}")
        results["auc_undefined_because"] = reason
    return results
