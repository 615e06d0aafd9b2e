"""Changes parameters between two rounds: creations, assignments, deletions, writing functions and settings."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from paramhub._client.router import Router
from paramhub._client.set_up import Call, SetUpCalls
from paramhub._client.trimming import KEPT_BYTES
from paramhub._core.code import Definition
from paramhub._core.spec import Change, Decay, Spec, TableSpec
from paramhub._protocol import control, queries
from paramhub._store.arrays import Bytes
from paramhub._store.rehearsal import help_server
from paramhub._transport.link import ShardRequest
from paramhub._transport.memory import Region

_T = TypeVar("_T")

Staging = Callable[[Region, int], list[ShardRequest]]  # lays an action's arrays out for a number of shards
Publisher = Callable[[Definition], None]


class Editor:
    """Only a client in the driver's process has a `publisher`, which sends code to the servers."""

    def __init__(self, router: Router, publisher: Publisher | None) -> None:
        self._router, self.publisher = router, publisher
        self.set_up = SetUpCalls() if router.is_worker else None  # The worker's first step ends its set-up.

    def publish(self, definition: Definition) -> None:
        """Makes sure that the servers have this code before the next request, if the driver has defined it."""
        if self.publisher:
            self.publisher(definition)
        if self._router.is_worker:  # Any answer of the coordinator gives a position after the driver's code.
            self._router.open(control.Open("-"))

    def perform(
        self, staging: Staging, results: bool = False, conflict_key: str = "", call: Call | None = None
    ) -> list[Bytes] | None:
        """Has an action performed, and waits for it. See `control.Act`.

        Returns:
            Each shard's results if `results` is set, and otherwise an empty list. None means that the action was left
            out, because a lower rank gave the same `conflict_key`, or because the user's `call` repeats the set-up.
        """
        router, stages = self._router, []

        def act(stage: int, epoch: int) -> bool:
            stages.append(stage)
            return router.position.edit(control.Act(stage, epoch, conflict_key, results, set_up)).applied

        with router.lock:
            set_up = self.set_up.identify(call) if self.set_up and call else None
            try:
                performed = self._stage(staging, act)
                if self.set_up and set_up:
                    self.set_up.settle(set_up, performed)
                if not performed:
                    return None
                return router.collect(stages[-1]) if results else []
            finally:
                if results and stages and router.member.view.lost is None:
                    router.member.call(control.Collected(stages[-1]), control.Reached)

    def create(self, spec: Spec, staging: Staging, replace: bool = False) -> control.Opened:
        """Creates a parameter, unless one of this name exists and `replace` is False."""

        def meanwhile() -> None:
            if self._router.shares_memory and self._router.is_worker:
                help_server(for_tables=isinstance(spec, TableSpec))

        return self._stage(
            staging, lambda stage, epoch: self._router.open(control.Declare(spec, stage, epoch, replace)), meanwhile
        )

    def configure(self, name: str, change: Callable[[Spec], Change]) -> None:
        spec = self._router.open(control.Open(name, wait=True)).spec
        assert spec
        self._router.member.call(control.Set({name: change(spec)}), control.Reached)

    def set_options(self, name: str, options: Mapping[Any, int | Decay | None]) -> None:
        with self._router.lock:
            spec = self._router.open(control.Open(name)).spec if "decay" in options else None
            if isinstance(spec, TableSpec) and spec.decay != options["decay"]:
                self._router.broadcast(queries.RequireRoom(name))
            self._router.position.edit(control.SetOptions(name, dict(options)))

    def redefine(self, name: str, change: Change) -> None:
        """Gives a parameter's rule new code from the next round on, if every server can run it."""
        self._router.broadcast(queries.Prepare(name, change), all_groups=True)
        self._router.position.call(control.Set({name: change}))

    def _stage(
        self, staging: Staging, commit: Callable[[int, int], _T], meanwhile: Callable[[], None] | None = None
    ) -> _T:
        """`commit` returns once the servers are done with the action."""
        with self._router.lock:
            self._router.catch_up()
            buffers = self._router.buffers
            # If this is interrupted, servers may read the region at any later time, so it is not used again.
            region, buffers.actions = buffers.actions, buffers.memory.region()
            region.used = 0
            try:
                outcome = self._router.stage(lambda shards: staging(region, shards), commit, True, meanwhile)
            except Exception:
                buffers.actions = region
                raise
            if region.used > KEPT_BYTES:
                region.release()
            buffers.actions = region
            return outcome
