"""The parameters that exist, with their current settings."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from paramhub._coordinator.log import Log
from paramhub._core import limits
from paramhub._core.builtins import is_additive
from paramhub._core.declaration import Standing
from paramhub._core.settings import BSP, ClusterConfig
from paramhub._core.spec import Change, Setting, Spec, TableSpec, TensorSpec
from paramhub._protocol import entries

_Settings = dict[str, Setting]


class CatalogState(Struct):
    specs: dict[str, Spec] = {}
    unclaimed: list[str] = []  # loaded, and not opened by a worker since
    # The rest is about this run's declarations.
    first: dict[str, tuple[_Settings, set[int]]] = {}  # the first of each name, and the ranks that have declared it
    lowest: dict[str, dict[int, tuple[int, int, _Settings]]] = {}  # by group of workers: a round, a rank, its settings
    configured: set[str] = set()
    conflict_keys: dict[str, tuple[int, int]] = {}  # a round, and the lowest rank that acted in it


class Catalog:
    def __init__(self, state: CatalogState, config: ClusterConfig, log: Log) -> None:
        self._state, self._config, self._log = state, config, log
        self.specs = state.specs

    def begin_run(self) -> None:
        self._state.first, self._state.configured = {}, set()
        self.pass_barrier()

    def pass_barrier(self) -> None:
        self._state.lowest, self._state.conflict_keys = {}, {}

    def names(self, unclaimed: bool) -> list[str]:
        return list(self._state.unclaimed if unclaimed else self.specs)

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.specs:
                known = ", ".join(map(repr, list(self.specs)[:20])) + (", ..." if len(self.specs) > 20 else "")
                raise KeyError(f"there is no parameter {name!r}; the cluster has {known or 'none yet'}")

    def check(self, spec: Spec) -> None:
        """Raises unless this parameter can work in this cluster."""
        limited = isinstance(spec, TableSpec) and (spec.limits != (1, None, None) or spec.decay)
        if self._config.server_groups > 1 and (limited or not is_additive(spec.rule)):
            what = "decay, min_count, max_rows or expire_after" if limited else spec.rule.name
            raise ValueError(f"{spec.name!r} cannot use {what} with server_groups above 1: its changes do not add up")
        if isinstance(spec, TableSpec) and spec.dtype != "float32" and self._config.server_groups > 1:
            raise ValueError(
                f"{spec.name!r} cannot be {spec.dtype} with server_groups above 1: rounding would lose changes"
            )
        if isinstance(spec, TableSpec) and spec.dtype == "int8":
            raise ValueError(f"{spec.name!r} cannot be int8, which is only for serving")
        if isinstance(spec, TensorSpec) and spec.secure_range:
            config, most = self._config, limits.SECURE_SUM_WORKERS if spec.reduce == "sum" else limits.SECURE_WORKERS
            if not config.in_lockstep:
                raise ValueError(f"{spec.name!r} cannot be secure under {config.sync}: it needs BSP with no backups")
            if not 2 <= config.workers <= most:
                raise ValueError(
                    f"{spec.name!r} cannot be secure with workers={config.workers}: a secure {spec.reduce} needs at "
                    f"least two workers, and at most {most}"
                )
        if spec.bits < 8 and not isinstance(self._config.sync, BSP):
            raise ValueError(
                f"{spec.name!r} cannot have bits={spec.bits} under {self._config.sync}: below 8 bits a worker must get "
                "the change of every round, as it does under BSP"
            )
        if spec.bits < 8 and spec.rule.replaces:
            raise ValueError(
                f"{spec.name!r} cannot have bits={spec.bits} with {spec.rule.name}: below 8 bits only changes survive, "
                "and this rule is pushed the values themselves"
            )

    def check_loaded(self, spec: Spec) -> None:
        """Raises unless a saved parameter may also take the place of the one with its name."""
        self.check(spec)
        existing = self.specs.get(spec.name, spec)
        if existing.layout != spec.layout:
            placed = " with another placement" if str(existing) == str(spec) else ""
            raise ValueError(f"{spec.name!r} is {existing} in this cluster, but {spec}{placed} in the saved model")

    def add(self, spec: Spec, loaded: bool = False) -> None:
        self.specs[spec.name] = spec
        if loaded and spec.name not in self._state.unclaimed:
            self._state.unclaimed.append(spec.name)

    def replace(self, spec: Spec) -> None:
        """Enters a new parameter, which forgets how one of the same name was declared."""
        self._state.first.pop(spec.name, None)
        self._state.lowest.pop(spec.name, None)
        self.add(spec)

    def claim(self, name: str) -> None:
        if name in self._state.unclaimed:
            self._state.unclaimed.remove(name)

    def drop(self, name: str) -> None:
        self.require([name])
        self.claim(name)
        del self.specs[name]
        self._state.first.pop(name, None)
        self._state.lowest.pop(name, None)

    def with_options(self, name: str, options: Mapping[Any, object]) -> Spec:
        self.require([name])
        try:
            spec = msgspec.convert(
                msgspec.to_builtins(self.specs[name]) | msgspec.to_builtins(options), type(self.specs[name])
            )
        except msgspec.ValidationError as error:
            raise ValueError(f"{name!r} cannot have these options: {error}") from None
        if not spec.rule.code:
            raise ValueError(f"{name!r} was loaded with state=False; declare it with a rule and its options")
        self.check(spec)
        self.specs[name] = spec
        return spec

    def standing(self, name: str, rank: int, declared: _Settings) -> Standing:
        """Notes a declaration, so that the outcome does not depend on which worker was quicker."""
        state, round = self._state, self._log.state.round
        first, ranks = state.first.setdefault(name, (declared, set()))
        late = rank not in ranks and declared == first and name in state.configured
        ranks.add(rank)
        by_group, group = state.lowest.setdefault(name, {}), rank // self._config.group_size
        then, lowest, theirs = by_group.get(group, (-1, 0, declared))
        if then == round and lowest < rank:
            return "outranked"
        by_group[group] = round, rank, declared
        return "overrides" if then == round and theirs != declared else "late" if late else "plain"

    def wins(self, conflict_key: str, rank: int) -> bool:
        """Whether no lower rank has acted under this key in this round."""
        then, lowest = self._state.conflict_keys.get(conflict_key, (-1, 0))
        if then == self._log.state.round and lowest < rank:
            return False
        self._state.conflict_keys[conflict_key] = self._log.state.round, rank
        return True

    def configure(self, changes: Mapping[str, Change]) -> None:
        """While a change waited in a step, its parameter may have been dropped, or replaced by one with no rule."""
        if changes := {
            name: each for name, each in changes.items() if name in self.specs and self.specs[name].rule.code
        }:
            for name, change in changes.items():
                self.specs[name] = structs.replace(self.specs[name], rule=self.specs[name].rule.changed(change))
            self._state.configured.update(changes)
            self._log.append(entries.Configure(changes))
