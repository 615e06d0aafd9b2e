"""Server groups: a copy's change since it last met the master, and the master's news for each copy."""

import numpy as np

from paramhub._checkpoint.parts import AnyShard
from paramhub._server.holdings import Holdings
from paramhub._store.arrays import Floats, Ids
from paramhub._store.index import Index

Values = dict[str, tuple[Ids, Floats]]


class Drift:
    """Remembers the values that a copy's rounds overwrite, the first time that they do."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._bases: dict[str, tuple[Index, list[Floats]]] = {}
        holdings.before_update = self._remember

    def take_changes(self) -> Values:
        bases, self._bases = self._bases, {}
        return {
            name: (seen.ids.copy(), self._holdings.get(name).values_of(seen.ids) - np.concatenate(base))
            for name, (seen, base) in bases.items()
        }

    def adopt(self, values: Values, now: int) -> None:
        for name, (ids, rows) in values.items():
            self._holdings.get(name).assign(ids, rows, now)

    def _remember(self, shard: AnyShard, ids: Ids) -> None:
        if shard.spec.name not in self._bases:
            self._bases[shard.spec.name] = Index(), []
        seen, base = self._bases[shard.spec.name]
        if len(new := _note(seen, ids)) or not base:  # a tensor has no ids, and is remembered whole
            base.append(shard.values_of(new))


class Master:
    def __init__(self, holdings: Holdings, copies: int) -> None:
        self._holdings = holdings
        self._news: list[dict[str, Index]] = [{} for _ in range(copies)]

    def exchange(self, copy: int, changes: Values, now: int) -> Values:
        """Adds a copy's changes, and returns all that has changed here since that copy last asked."""
        for name, (ids, change) in changes.items():
            shard = self._holdings.get(name)
            shard.check(ids, change)
            shard.assign(ids, shard.values_of(ids) + change, now)
            for news in self._news:
                if name not in news:
                    news[name] = Index()
                _note(news[name], ids)
        news, self._news[copy] = self._news[copy], {}
        return {name: (seen.ids.copy(), self._holdings.get(name).values_of(seen.ids)) for name, seen in news.items()}


def _note(seen: Index, ids: Ids) -> Ids:
    """Adds those of the distinct ids that are new, and returns them."""
    new: Ids = ids[seen.find(ids)[0] < 0]
    seen.add(new)
    return new
