"""Reads a model from the servers of a live cluster."""

from collections.abc import Sequence

from paramhub._client.fetch import Fetch, TensorCopy, room_for, unmerged
from paramhub._client.plan import ReadPlan, TensorRead
from paramhub._client.router import RequestBuilder, Router
from paramhub._client.trimming import KEPT_BYTES
from paramhub._core.spec import Spec
from paramhub._protocol import control
from paramhub._transport.link import Response, ShardRequest
from paramhub._transport.memory import Buffer


class ServerReader:
    """A worker keeps copies of its tensors, and gets values in their parameter's `bits`. Others get exact values."""

    may_move = True

    def __init__(self, router: Router) -> None:
        self.router, self.row_order = router, router.row_order
        self.uses_disk = False  # as the last read of rows has said

    @property
    def shards(self) -> int:
        return self.router.shards

    def names(self) -> list[str]:
        return self.router.member.call(control.ListNames(), control.Names).names

    def find(self, name: str) -> Spec | None:
        return self.router.open(control.Open(name)).spec

    def latest_round(self) -> int:
        return self.router.member.call(control.GetStatus(), control.Status).round

    def query(self, build: RequestBuilder, state: bool = False) -> list[Response]:
        with self.router.lock:
            self.router.catch_up()
            return self.router.read(build, state)

    def pull(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> None:
        with self.router.lock:
            self.router.catch_up()
            self.fetch(plans, tensors)

    def fetch(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> int:
        """Fills the outputs with one request to each shard, and returns the bytes that came."""
        fetch: Fetch | None = None

        def build(shards: int) -> list[ShardRequest]:
            nonlocal fetch
            if len(plans) == 1 and not tensors and (request := unmerged(plans[0], shards)):
                fetch = None
                return [request]
            fetch = self._lay_out(plans, tensors, shards)
            return fetch.requests

        responses = self.router.read(build)
        if not fetch:
            return plans[0].out.nbytes
        received, self.uses_disk = fetch.finish(responses), fetch.uses_disk
        for plan, (_, merge, routed) in zip(plans, fetch.rows, strict=True):
            plan.deliver(merge, routed.array)
        if self.router.buffers.pulls.used > KEPT_BYTES:
            self.router.buffers.pulls.release()
        return received

    def _lay_out(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead], shards: int) -> Fetch:
        router, region, rows = self.router, self.router.buffers.pulls, []
        region.used = 0
        for plan in plans:
            merge = plan.merged(shards)
            direct = merge.unchanged and not (router.shares_memory or plan.use_routed)
            rows.append((plan.tables, merge, Buffer(plan.out) if direct else room_for(merge, region)))
        if not tensors:
            return Fetch(rows, (), shards, region, router.is_worker)
        if router.is_worker:
            copies = [router.buffers.copy_of(layout, shards) for layout, _ in tensors]
        else:
            copies = [TensorCopy(layout, Buffer(out), shards, 32) for layout, out in tensors]
        return Fetch(rows, copies, shards, region, router.is_worker, 0, [out for _, out in tensors])
