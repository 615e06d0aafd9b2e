"""What the coordinator knows of each rank in a run."""

from typing import Literal

from msgspec import Struct, field

from paramhub._coordinator.barriers import BarriersState
from paramhub._coordinator.rounds import Outcome, RoundsState
from paramhub._coordinator.tasks import TaskSet
from paramhub._core.spec import Change
from paramhub._protocol import control
from paramhub._protocol.secure import Advert, Cohort, Unmasking


class Rank(Struct):
    number: int
    steps: int = 0  # that are settled
    restarted: bool = False  # its process continues another's work, or the next one will
    repeats_set_up: bool = False  # its process was restarted, and has yet to commit a step
    phase: Literal["expected", "present", "returned", "gone"] = "expected"
    member: int = 0
    process: control.Process = control.NO_PROCESS
    interpreter: int = 0
    waiting: control.CallId | None = None  # for the answer to a commit, a barrier, a name or a task
    revealing: control.CallId | None = None  # the call that gets that answer instead, in a secure round
    waited: int = 0  # ticks since that call, or since the rank was expected
    changes: dict[str, Change] = {}  # that it brought to the barrier
    purpose: control.Gather | control.UseSaved | None = None  # of that barrier
    unsettled: int = 0
    launches: int = 0
    incarnation: int = 0
    cause: str = ""
    failed: bool = False  # for good
    lingered: bool = False  # then the driver killed it, and its exit code says nothing

    @property
    def committed(self) -> int:
        return self.steps + self.unsettled


class CommittedStep(Struct, frozen=True):
    rank: int
    call: control.CallId
    commit: control.Commit


class SecureState(Struct):
    phase: Literal["advertising", "dealing", "masking", "revealing"] = "advertising"
    waiting: dict[int, Advert] = {}  # for the next cohort
    cohort: Cohort | None = None  # the latest one
    present: set[int] = set()  # its ranks whose processes still take part
    dealers: list[int] = []  # its ranks that the others have masks with
    shares: dict[int, dict[int, bytes]] = {}  # what each rank has sent in this phase
    unmasking: list[Unmasking] | None = None  # for the round that is next to be applied, once that is decided


class RunState(Struct):
    restarts: int | None  # None if the workers connect by themselves; otherwise the driver launches them
    ranks: list[Rank]
    rounds: RoundsState[CommittedStep]
    barriers: BarriersState
    secure: SecureState = field(default_factory=SecureState)
    tasks: dict[str, TaskSet] = {}
    found_done: dict[str, bool] = {}  # whether each of the tasks were finished when a worker first asked for them
    takers: dict[int, str] = {}  # the tasks that a rank waits for
    awaited: dict[int, str] = {}  # the parameter that a rank waits for
    meeting: dict[int, dict[str, int]] = {}  # the offers of the ranks that wait to meet
    outcomes: list[Outcome[CommittedStep]] = []  # that wait for the servers to measure the first one's first round
    measuring: int = 0  # the position of the `Measure` entry
    halted: bool = False  # a rank has failed for good: no round may close without it, and reach a checkpoint
    parked: list[CommittedStep] = []  # committed since then
    restoring: tuple[control.CallId, control.SetUpCall] | None = None  # the last `worker.load`, to note once it is made
    evicted: list[int] = []  # incarnations
    last_incarnation: int = 0
