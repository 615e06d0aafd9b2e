"""The options of a training job, and their checks."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import paramhub as ph
from paramhub._core import limits
from paramhub._core.settings import MemorySettings

if TYPE_CHECKING:  # the command line imports this module, and must start quickly
    from paramhub.tabular._models.folder import Folder

Model = Literal["linear", "fm"]
Task = Literal["binary", "regression"]


@dataclass(frozen=True)
class Learning:
    """What the user has said about the model and its steps. None leaves the choice to `Plan`."""

    model: Model | None = None
    task: Task | None = None
    positive: str | None = None
    epochs: int | None = None
    lr: float | None = None
    l2: float | None = None
    factors: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.model is not None:
            limits.one_of("model", self.model, "linear", "fm")
        if self.task is not None:
            limits.one_of("task", self.task, "binary", "regression")
        for name, most in {"epochs": 2**31, "factors": 1024, "batch_size": 2**31}.items():
            if getattr(self, name) is not None:
                limits.whole(name, getattr(self, name), 1, most)
        if self.lr is not None and not limits.real("lr", self.lr, 0, 1000):
            raise ValueError("lr must be above 0")
        if self.l2 is not None:
            limits.real("l2", self.l2, 0, 1e6)
        if self.model == "linear" and self.factors is not None:
            raise ValueError("a linear model has no factors; leave out --factors or --model linear")
        if self.task == "regression" and self.positive is not None:
            raise ValueError("a regression has no positive class; leave out --positive or --task regression")

    @property
    def sets_steps(self) -> bool:
        return (self.lr, self.l2, self.batch_size) != (None, None, None)


@dataclass(frozen=True)
class Running:
    """Where a job runs."""

    workers: int
    servers: int
    sync: "ph.BSP | ph.SSP | ph.ASP"
    engine: "Literal['local', 'ray', 'spark'] | ph.Ray"
    seed: int
    checkpoints: "Folder | None"
    encrypt: bool = True
    memory: MemorySettings = MemorySettings()  # noqa: RUF009 - It is frozen.

    def __post_init__(self) -> None:
        limits.whole("workers", self.workers, 1)
        limits.whole("servers", self.servers, 1)
        limits.whole("seed", self.seed)


def parse_sync(text: str) -> "ph.BSP | ph.SSP | ph.ASP":
    """The sync mode that a `--sync` value names."""
    mode = text.lower()
    if staleness := re.fullmatch(r"ssp:([0-9]+)", mode):
        return ph.SSP(staleness=int(staleness[1]))
    if mode not in ("bsp", "asp"):
        raise ValueError(f"--sync must be bsp, asp or ssp:N with a staleness N such as 2, not {text!r}")
    return ph.BSP() if mode == "bsp" else ph.ASP()
