"""`Worker`: one rank of a cluster."""

import atexit
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike

from paramhub import _limits
from paramhub._client import inputs
from paramhub._client.session import Publisher, Staging
from paramhub._client.stepping import WorkerSession
from paramhub._client.table import Table
from paramhub._client.tensor import Tensor
from paramhub._messages import control, queries
from paramhub._rule import Rule, checked_rule, require_room
from paramhub._spec import Change, Placement, Reduce, Spec, TableSpec, TensorSpec
from paramhub._wire.link import Ask
from paramhub._wire.membership import Endpoint, Membership, this_process
from paramhub._wire.memory import NO_IDS, Buffer
from paramhub.init import Zeros, _Initialiser

_Spec = TypeVar("_Spec", TableSpec, TensorSpec)


class Worker:
    """One rank. `cluster.run` passes one to its function; `cluster.connect` and `ph.connect` return one.

    `rank` is its number from 0, and `size` is how many workers the cluster has. The rank is live until `close`, or the
    end of a `with` block; after an exception there, it counts as dead.
    """

    _launched: "Worker | None" = None  # the one that `paramhub run` has joined for this process

    def __init__(
        self, endpoint: Endpoint, rank: int | None, ticket: int = 0, publisher: Publisher | None = None
    ) -> None:
        rank = None if rank is None else _limits.whole("rank", rank)
        member = Membership(endpoint, control.JoinWorker(this_process(), rank, ticket))
        try:
            self._session = WorkerSession(member, publisher)
        except BaseException:
            member.close("the worker could not start")
            raise
        self.rank: int = member.joined.rank
        self.size: int = member.config.workers
        atexit.register(self._leave_at_exit)

    @property
    def steps(self) -> int:
        """The steps that this rank has committed in this run, applied or dropped, before a restart or resume too."""
        return self._session.steps

    def table(
        self,
        name: str,
        dim: int | None = None,
        rule: Rule | None = None,
        init: _Initialiser | None = None,
        *,
        reduce: Reduce | None = None,
        placement: Placement | None = None,
        min_count: int | None = None,
        max_rows: int | None = None,
    ) -> Table:
        """Creates a table, or opens it and changes no value. With the name alone, it waits for another to create it.

        `init` defaults to `ph.init.Zeros()`. `reduce` is "mean" or, for `Add`, "sum". `placement` is "hash", or
        "modulo" for id mod servers. An id is stored once `min_count` (1) rounds have pushed it. Past `max_rows`, which
        is split evenly over the servers, the rows updated longest ago leave. Another `dim`, kind of rule or option
        than the table has is a `ValueError`; other settings of its rule act like `configure`.
        """
        name = inputs.name(name)
        stated: dict[str, Any] = _stated(
            reduce=None if reduce is None else _limits.one_of("reduce", reduce, "mean", "sum"),
            dim=None if dim is None else _limits.whole("dim", dim, 1, _limits.DIM),
            placement=None if placement is None else _limits.one_of("placement", placement, "hash", "modulo"),
            min_count=None if min_count is None else _limits.whole("min_count", min_count, 1, 2**24),
            max_rows=None if max_rows is None else _limits.whole("max_rows", max_rows, 1),
        )
        if not isinstance(init, _Initialiser | None):
            raise TypeError(f"init must be one of ph.init, such as ph.init.Normal(std=0.01), not {init!r:.80}")

        def creation() -> tuple[Spec, Staging]:
            if rule is None or dim is None:
                raise TypeError(f"table {name!r} does not exist yet, so it needs both dim and rule")
            options: dict[str, Any] = {"reduce": rule._kind.traits.reduce} | stated
            spec = TableSpec(name, rule=rule._spec, init=(init or Zeros())._spec(), seed=config.seed, **options)
            nothing = (NO_IDS, Buffer(np.empty(0, np.float32)))
            return spec, lambda _: [Ask(shard, queries.Create(spec), nothing) for shard in range(config.shards)]

        config = self._session.membership.config
        return Table(self._session, self._declare(TableSpec, name, rule, stated, creation))

    def tensor(
        self, name: str, initial: ArrayLike | None = None, rule: Rule | None = None, *, reduce: Reduce | None = None
    ) -> Tensor:
        """Creates a tensor, or opens it and changes no value. With the name alone, it waits for another to create it.

        `reduce` is "mean" or, for `Add`, "sum". Another shape, kind of rule or `reduce` than the tensor has is a
        `ValueError`; other settings of its rule act like `configure`.
        """
        name = inputs.name(name)
        values = None if initial is None else inputs.numbers(initial, f"the values of {name!r}")
        stated: dict[str, Any] = _stated(
            shape=None if values is None else values.shape,
            reduce=None if reduce is None else _limits.one_of("reduce", reduce, "mean", "sum"),
        )

        def creation() -> tuple[Spec, Staging]:
            if rule is None or values is None:
                raise TypeError(f"tensor {name!r} does not exist yet, so it needs both initial values and a rule")
            spec = TensorSpec(name, values.shape, rule._spec, stated.get("reduce", rule._kind.traits.reduce))
            return spec, Tensor(self._session, spec)._staging(queries.Create(spec), values)

        return Tensor(self._session, self._declare(TensorSpec, name, rule, stated, creation))

    def step(self, weight: float = 1.0) -> bool:
        """Ends a step, whose pushes count on all servers or on none, and waits as the sync mode asks.

        Returns False if the step was dropped as late. `weight` is its share in the round's mean, usually the size of
        the batch; with 0 its pushes are ignored. If a push held NaN or infinity, the step is discarded with a
        `ValueError`, and does not count.
        """
        return self._session.step(_limits.real("weight", weight, 0, 1e308))

    def barrier(self) -> None:
        """Waits for all live workers, and is out of the rounds meanwhile. Then pulls see all earlier steps."""
        self._session.barrier()

    def close(self) -> None:
        """Leaves the cluster, so that the others go on without this rank. Pending pushes are discarded."""
        self._leave(failed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._leave(failed=error is not None and not (isinstance(error, SystemExit) and not error.code))

    def __repr__(self) -> str:
        return f"<Worker {self.rank} of {self.size}>"

    def _leave(self, failed: bool) -> None:
        atexit.unregister(self._leave_at_exit)
        self._session.leave(failed)

    def _leave_at_exit(self) -> None:
        self._session.leave(failed=self._session.membership.lost is not None or hasattr(sys, "last_value"))

    def _declare(
        self,
        kind: type[_Spec],
        name: str,
        rule: Rule | None,
        stated: dict[str, Any],
        creation: Callable[[], tuple[Spec, Staging]],
    ) -> _Spec:
        rule = None if rule is None else checked_rule(rule)
        session, declared = self._session, Change(rule._spec.settings) if rule else None
        with session.lock, session.outside_compute():
            if rule and not rule._kind.built_in:
                session.offer(rule._kind)
            opened = session.open(control.Open(name, wait=not (rule or stated), declared=declared))
            if not opened.spec:
                spec, staging = creation()
                opened, _ = session.stage_and_commit(staging, lambda stage: session.open(control.Declare(spec, stage)))
            existing = _matching(opened.spec, kind, rule, stated)
            resumed, pending = session.membership.joined.resumed, session.has_pending_change(name)
            if rule and rule._spec.code != existing.rule.code:
                require_room(existing.rule, rule._spec)
                kept = {
                    key: value
                    for key, value in existing.rule.settings.items()
                    if resumed and key in rule._spec.settings
                }
                session.redefine(name, change := Change(rule._spec.settings | kept, rule._spec.code))
                session.specs[name] = existing = structs.replace(existing, rule=existing.rule.changed(change))
            elif not pending:
                session.specs[name] = existing
            if rule and (opened.news or pending) and not resumed:
                require_room(existing.rule, rule._spec)
                session.configure(name, lambda _: Change(rule._spec.settings))
        return existing


def _stated(**options: Any) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}


def _matching(existing: Spec | None, kind: type[_Spec], rule: Rule | None, stated: dict[str, Any]) -> _Spec:
    assert existing
    if not isinstance(existing, kind):
        raise ValueError(f"{existing.name!r} is {existing}, not a {'table' if kind is TableSpec else 'tensor'}")
    if rule and rule._spec.name != existing.rule.name:
        raise ValueError(f"{existing.name!r} has the rule {existing.rule}, but is declared here with {rule}")
    for option, value in stated.items():
        if (has := getattr(existing, option)) != value:
            raise ValueError(f"{existing.name!r} has {option}={has!r}, but is declared here with {option}={value!r}")
    return existing


def connect(
    address: str | None = None,
    token: str | None = None,
    *,
    rank: int | None = None,
    tls_ca: "str | os.PathLike[str] | None" = None,
    timeout: float = _limits.HANDSHAKE_SECONDS,
) -> Worker:
    """Joins a running cluster as a worker, by default with the lowest free rank. Use it in a `with` block.

    What is not given comes from `PARAMHUB_ADDRESS`, `PARAMHUB_TOKEN`, `RANK` (as torchrun sets it) and
    `PARAMHUB_TLS_CA`, the certificate to trust if the cluster uses TLS. `timeout` bounds the wait for an answer from
    that address. Under `paramhub run`, a bare `connect()` returns this process's worker.
    """
    if address is None and Worker._launched:
        return Worker._launched
    if rank is None and (text := os.environ.get("RANK", "").strip()):
        if not text.isdecimal():
            raise ValueError(f"RANK must be a whole number, not {text!r}")
        rank = int(text)
    return Worker(Endpoint.given(address, token, tls_ca, timeout), rank)
