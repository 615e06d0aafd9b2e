"""From files to a saved model, its report and its quality: the driver's side of `paramhub train`."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import xxhash

import paramhub as ph
from paramhub._data.labels import Task
from paramhub._data.schema import ColumnChoice, infer_schema
from paramhub._data.spill import Spill
from paramhub._models import quality, worker
from paramhub._models.dataset import Dataset, read_test, read_training
from paramhub._models.plan import Model, Plan
from paramhub._models.progress import note
from paramhub._models.saved import VERSION, Description, SavedModel

Figures = dict[str, str | int | float | None]


@dataclass(frozen=True)
class Job:
    files: Sequence[Path]
    out: Path
    report: Path
    columns: ColumnChoice
    test: Path | None = None
    model: Model = "fm"
    task: Task | None = None
    epochs: int | None = None
    workers: int = 2
    servers: int = 1
    sync: ph.BSP | ph.SSP | ph.ASP = field(default_factory=ph.BSP)
    engine: Literal["local", "ray", "spark"] = "local"
    seed: int = 0
    checkpoints: Path | None = None


def train(job: Job) -> tuple[Figures, ph.Stats]:
    """Every file is read and checked before anything is trained or written."""
    _check_paths(job)
    schema = infer_schema(job.files[0], job.columns, note)
    with tempfile.TemporaryDirectory(prefix="paramhub-data-") as scratch:
        data = read_training(job.files, schema, job.task, Path(scratch), job.seed)
        test = read_test(job.test, schema, data.target.task, Path(scratch)) if job.test else None
        plan = Plan.make(data, job.model, job.epochs, job.workers, job.seed)
        if plan.held_out is not None:
            note(f"Holding out {plan.held_out.rows:,} of the rows, to tell when to stop")
        job.out.mkdir(parents=True, exist_ok=True)
        with _cluster(job, data, plan) as cluster:
            work = cluster.run(worker.train, plan, data.scaling)
            cluster.save(job.out)
            Description(VERSION, job.model, data.target, schema).write(job.out)
            stats = cluster.stats()
        stats.to_html(job.report)
        note(f"Saved the model of epoch {work[0].kept_epoch} in {job.out}, and the report in {job.report}")
        figures: Figures = {
            "task": data.target.task,
            "rows": data.spill.rows,
            "epochs": work[0].epochs,
            "examples_per_second": round(sum(done.examples for done in work) / max(done.seconds for done in work)),
        }
        if test is not None:
            figures |= _test(SavedModel(job.out), test)
    return figures, stats


def _check_paths(job: Job) -> None:
    for path in [*job.files, *([job.test] if job.test else [])]:
        path.stat()  # a missing file is better told now than after a long read
    if job.out.exists() and not job.out.is_dir():
        raise ValueError(f"--out {job.out} is a file, not a folder")
    if job.out.exists() and any(job.out.iterdir()) and not (job.out / "manifest.json").exists():
        raise ValueError(f"--out {job.out} holds files that are no saved model; give a new or an empty folder")
    if job.checkpoints and job.checkpoints.resolve().is_relative_to(job.out.resolve()):
        raise ValueError(f"--checkpoints {job.checkpoints} must lie outside --out {job.out}")


def _cluster(job: Job, data: Dataset, plan: Plan) -> ph.Cluster:
    return ph.Cluster(
        job.workers,
        job.servers,
        job.sync,
        engine=job.engine,
        seed=job.seed,
        balance_check=None,  # the ids are hashes, so they are spread evenly
        checkpoints=_checkpoints(job.checkpoints, job.workers, data, plan) if job.checkpoints else None,
    )


def _checkpoints(root: Path, workers: int, data: Dataset, plan: Plan) -> ph.Checkpoints:
    """A folder named after all that decides which rows a step takes, so that no other job resumes from it."""
    settings = (plan.model, plan.target, plan.seed, workers, plan.steps_an_epoch, plan.held_out is None)
    folder = root / f"job-{xxhash.xxh3_64_hexdigest(data.spill.checksum + repr(settings).encode())}"
    if not folder.exists() and any(root.glob("job-*")):
        note(f"The checkpoints in {root} are of other data or settings: starting afresh beside them")
    return ph.Checkpoints(folder, every=min(max(plan.steps_an_epoch, 100), 1000))


def _test(model: SavedModel, test: Spill) -> Figures:
    target = model.description.target
    for warning in model.strange_columns(test.blocks()[0].load()):
        note(f"In the test file, {warning}")
    truth, predictions = quality.predict_all(test, target, model.predict)
    if target.task == "regression":
        return {"test_rows": test.rows, "rmse": quality.rmse(truth, predictions)}
    auc = quality.auc(truth, predictions)
    figures: Figures = {"test_rows": test.rows, "auc": auc, "logloss": quality.logloss(truth, predictions)}
    if auc is None:
        reason = f"the test file has only one class: every label is {'positive' if truth[0] else 'negative'}"
        note(f"AUC is undefined, because {reason}")
        figures["auc_undefined_because"] = reason
    return figures
