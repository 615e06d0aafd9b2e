"""A model that lies in this process. It is read by the code that a server would use, with no socket between."""

from collections.abc import Mapping, Sequence

import numpy as np

from paramhub._client.plan import ReadPlan, TensorRead
from paramhub._client.router import RequestBuilder
from paramhub._core.spec import Spec
from paramhub._server import reads
from paramhub._server.parameters import ParameterStore
from paramhub._store import moves
from paramhub._store.shards import AnyShard
from paramhub._store.tensor import TensorShard
from paramhub._transport.link import Response


class LocalReader:
    """Reads shards in this process, from any number of threads at once."""

    shards, may_move = 1, False
    states = 0  # that it has had

    def __init__(self, shards: Mapping[str, AnyShard], round: int) -> None:
        self.replace(shards, round)

    def replace(self, shards: Mapping[str, AnyShard], round: int) -> None:
        """No thread may be reading values, but one may be looking a name up."""
        parameters = ParameterStore(0, 1)
        for shard in shards.values():
            parameters.install(shard)
        self.parameters, self._round, self.states = parameters, round, self.states + 1

    def names(self) -> list[str]:
        return list(self.parameters.by_name)

    def find(self, name: str) -> Spec | None:
        shard = self.parameters.by_name.get(name)
        return None if shard is None else shard.spec

    def latest_round(self) -> int:
        return self._round

    def row_order(self, shard: int) -> None:
        return None

    def pull(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> None:
        for plan in plans:
            reader = self.parameters.reader(*plan.tables.key)
            if reader.widths != plan.tables.widths:
                raise ValueError(f"the rows of {plan.tables.names[0]!r} have another dim than this handle")
            reader.read(plan.sizes, plan.ids, plan.out)
        for layout, out in tensors:
            if len(values := self.parameters.find(layout.name, TensorShard).values) != len(out):
                raise ValueError(f"{layout.name!r} has another shape than this handle")
            moves.copy(values, out)

    def query(self, build: RequestBuilder, state: bool = False) -> list[Response]:
        responses = []
        for request in build(1):
            reply, extras = reads.answer(
                self.parameters, request.query, [each.array.view(np.uint8) for each in request.inputs]
            )
            responses.append((reply, [extra.view(np.uint8) for extra in extras]))
        return responses
