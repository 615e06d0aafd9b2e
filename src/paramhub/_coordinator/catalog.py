"""The parameters that exist, with their current settings."""

from collections.abc import Callable, Iterable

from msgspec import structs

from paramhub._coordinator.log import Log
from paramhub._messages import control
from paramhub._settings import ClusterConfig
from paramhub._spec import Change, Spec, TableSpec


class Catalog:
    def __init__(self, config: ClusterConfig, log: Log) -> None:
        self.specs: dict[str, Spec] = {}
        self.on_added: Callable[[str], None] = lambda name: None
        self._config, self._log = config, log
        self.begin_run()

    def begin_run(self) -> None:
        self._first_declared: dict[str, tuple[Change, set[int]]] = {}  # and the ranks that have declared it
        self._lowest: dict[tuple[str, int], tuple[int, int, Change]] = {}  # by group: a round, a rank, its settings
        self._configured: set[str] = set()

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.specs:
                known = ", ".join(map(repr, list(self.specs)[:20])) + (", ..." if len(self.specs) > 20 else "")
                raise KeyError(f"there is no parameter {name!r}; the cluster has {known or 'none yet'}")

    def check(self, spec: Spec) -> None:
        """Raises unless this parameter may be created, or take the place of the one with its name."""
        bounded = isinstance(spec, TableSpec) and (spec.min_count > 1 or spec.max_rows is not None)
        if self._config.copies > 1 and (
            bounded or spec.rule.replaces or spec.rule.code.startswith("paramhub.rules.FTRL")
        ):
            what = "min_count or max_rows" if bounded else spec.rule.name
            raise ValueError(f"{spec.name!r} cannot use {what} with server_groups above 1: its changes do not add up")
        existing = self.specs.get(spec.name, spec)
        if _layout(existing) != _layout(spec):
            placed = " with another placement" if str(existing) == str(spec) else ""
            raise ValueError(f"{spec.name!r} is {existing} in this cluster, but {spec}{placed} in the saved model")

    def add(self, spec: Spec) -> None:
        self.specs[spec.name] = spec
        self.on_added(spec.name)

    def is_news(self, name: str, rank: int, declared: Change) -> bool:
        """Whether a declaration changes the settings, whichever worker was quicker.

        Of those in one round the lowest rank's holds, and a slow worker's first undoes no schedule under way.
        """
        first, ranks = self._first_declared.setdefault(name, (declared, set()))
        late = rank not in ranks and declared == first and name in self._configured
        ranks.add(rank)
        group = name, rank // self._config.group_size
        round, lowest, theirs = self._lowest.get(group, (-1, 0, declared))
        if round == self._log.round and lowest < rank:
            return False
        self._lowest[group] = self._log.round, rank, declared
        rule = self.specs[name].rule
        return (round == self._log.round and theirs != declared) or (not late and rule.changed(declared) != rule)

    def pass_barrier(self) -> None:
        self._lowest.clear()

    def configure(self, changes: dict[str, Change]) -> None:
        if not changes:
            return
        for name, change in changes.items():
            self.specs[name] = structs.replace(self.specs[name], rule=self.specs[name].rule.changed(change))
        self._configured.update(changes)
        self._log.append(control.Configure(changes))


def _layout(spec: Spec) -> tuple[object, ...]:
    """What open handles and staged steps rely on."""
    return (spec.dim, spec.placement) if isinstance(spec, TableSpec) else (spec.shape, spec.rule.whole)
