"""What a `Table` or `Tensor` needs of its surroundings, be they a worker, the driver or a saved model."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from paramhub._client.pushes import Pushes
from paramhub._client.servers import Again, Answer, OnReply, Servers
from paramhub._code import Definition
from paramhub._errors import ClusterLost
from paramhub._messages import control, queries
from paramhub._spec import Change, Spec
from paramhub._wire.link import Ask
from paramhub._wire.membership import Membership
from paramhub._wire.memory import Buffer, Memory, Region

_T = TypeVar("_T")
_KEPT_BYTES = 1 << 26  # of shared memory that one large call leaves for the next

Staging = Callable[[Region], list[Ask]]  # lays an action's arrays out, and gives each shard's ask
Publisher = Callable[[Definition], None]


class Session(ABC):
    """`scratch` is for one read. `copies` holds a worker's last pulled tensors, with the version of each piece."""

    keeps_copies = False

    def __init__(self, shards: int, share: bool) -> None:
        self.shards = shards
        self.lock = threading.RLock()
        self.memory = Memory(share)
        self.scratch, self.copies_region = self.memory.region(), self.memory.region()
        self.copies: dict[str, tuple[Buffer, list[int]]] = {}

    def read(self, operation: Callable[..., _T], *args: Any) -> _T:
        """Runs an operation that only asks, again if a link breaks."""
        with self.lock:
            self.catch_up()
            while True:
                self.scratch.used = 0
                try:
                    return operation(*args)
                except Again:
                    continue
                finally:
                    if self.scratch.used > _KEPT_BYTES:
                        self.scratch.release()

    def pull(self, operation: Callable[..., int], *args: Any) -> None:
        """A read of values. The operation returns how many bytes it moved."""
        self.read(operation, *args)

    def push(self, operation: Callable[[Pushes], None]) -> None:
        raise TypeError("only a worker can push; from the driver, use assign")

    def catch_up(self) -> None:  # noqa: B027
        """Makes the next read see what the caller may expect."""

    def offer(self, definition: Definition) -> None:  # noqa: B027
        """Sees to it that the servers have this code, if this process may send it."""

    @abstractmethod
    def ask(self, asks: list[Ask], on_reply: OnReply | None = None, state: bool = False) -> list[Answer]:
        """Only within `read`. With `state`, the optimiser's state is wanted, which a master copy lacks."""

    @abstractmethod
    def perform(self, staging: Staging) -> list[Answer]:
        """Has an action performed between two rounds, and waits for it."""

    @abstractmethod
    def configure(self, name: str, change: Callable[[Spec], Change]) -> None: ...


class ClusterSession(Session):
    """The driver's session: each read sees the latest round of the master copy."""

    def __init__(self, member: Membership, publisher: Publisher | None) -> None:
        member.wait_for_servers()
        super().__init__(member.config.shards, member.config.transport == "auto")
        self.membership = member
        self.position = member.joined.position
        self._publisher = publisher
        self._copy, self._state_copy = member.config.master, 0
        self._servers = Servers(member, self.memory, self._abandon_outputs)
        self._stage_numbers = itertools.count(1)
        self._actions = self.memory.region()

    def catch_up(self) -> None:
        self.position = self.membership.call(control.Begin(), control.Reached).position

    def offer(self, definition: Definition) -> None:
        if self._publisher:
            self._publisher(definition)

    def ask(self, asks: list[Ask], on_reply: OnReply | None = None, state: bool = False) -> list[Answer]:
        return self._servers.read(asks, self._state_copy if state else self._copy, self.position, on_reply)

    def open(self, command: control.Open | control.Declare) -> control.Opened:
        with self.lock:
            opened = self.membership.call(command, control.Opened)
            self.position = opened.position
            return opened

    def perform(self, staging: Staging) -> list[Answer]:
        def run(number: int) -> None:
            self.position = self.membership.call(control.Run(number), control.Reached).position

        return self.stage_and_commit(staging, run)[1]

    def stage_and_commit(self, staging: Staging, commit: Callable[[int], _T]) -> tuple[_T, list[Answer]]:
        with self.lock:
            self.catch_up()
            region, copies = self._actions, range(self.membership.config.master + 1)
            self._actions = self.memory.region()  # if this is interrupted, servers may read the old one at any time
            region.used = 0
            try:
                outcome = self._stage(staging(region), copies, commit)
                answers = self._collect(copies)
            except Exception:
                self._actions = region
                raise
            if region.used > _KEPT_BYTES:
                region.release()
            self._actions = region
            return outcome, answers

    def configure(self, name: str, change: Callable[[Spec], Change]) -> None:
        spec = self.open(control.Open(name, wait=True)).spec
        assert spec
        self.membership.call(control.Set({name: change(spec)}), control.Reached)

    def redefine(self, name: str, change: Change) -> None:
        """Gives a parameter's rule new code from the next round on, if every server can run it."""
        asks = [Ask(shard, queries.Prepare(name, change)) for shard in range(self.shards)]
        self._servers.tell_all(asks, range(self.membership.config.copies), self.position)
        self.position = self.membership.call(control.Set({name: change}), control.Reached).position

    def close(self) -> None:
        """Frees the shared memory, once the membership has ended. Servers keep what they still need of it."""
        with self.lock:
            self._servers.close()
            self.memory = Memory(share=False)
            self.scratch, self.copies_region, self._actions = (self.memory.region() for _ in range(3))
            self.copies = {}
            self._servers = Servers(self.membership, self.memory, self._abandon_outputs)

    def _stage(self, asks: list[Ask], copies: range, commit: Callable[[int], _T]) -> _T:
        """Stages each ask's query, an action, at every holder of its shard. Then it has `commit` name the stage."""
        number = next(self._stage_numbers)
        staged = [Ask(shard, queries.Stage(number, action), inputs) for shard, action, inputs, _ in asks]  # type: ignore[arg-type]
        try:
            self._servers.tell_all(staged, copies, self.position)
            return commit(number)
        except ClusterLost:
            raise
        except Exception:
            self.membership.call(control.Abandon(number), control.Reached)
            raise

    def _collect(self, copies: range) -> list[Answer]:
        """Waits until every holder has applied all that this session did, and raises what failed there."""
        asks = [Ask(shard, queries.Collect()) for shard in range(self.shards)]
        return self._servers.tell_all(asks, copies, self.position)

    def _abandon_outputs(self) -> None:
        self.scratch.release()
        self.copies_region.release()
        self.scratch, self.copies_region, self.copies = self.memory.region(), self.memory.region(), {}
