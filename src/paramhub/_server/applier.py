"""Applies the log to a server's holdings, and lets each request in once the log has reached what it needs."""

import functools
import hmac
import threading
import time
from pathlib import Path

from paramhub import _code
from paramhub._checkpoint import parts
from paramhub._errors import CheckpointError, ClusterLost, Failure
from paramhub._messages import control, queries
from paramhub._messages.queries import Reply
from paramhub._server.holdings import Arrays, Holdings, typed
from paramhub._server.reconcile import Drift, Master, Values
from paramhub._spec import Change
from paramhub._store.arrays import Bytes
from paramhub._wire.link import Ask, Link
from paramhub._wire.membership import Membership
from paramhub._wire.memory import Buffer


class Applier:
    """One lock guards all holdings, so no request sees half an entry."""

    def __init__(self, member: Membership) -> None:
        self._member, self._config, self._index = member, member.config, member.joined.rank
        config, self._recorder = member.config, member.recorder
        self.holdings = {
            place: Holdings(place[1], config.shards, self._recorder) for place in config.held_by(self._index)
        }
        self._lock = threading.Lock()
        self._advanced = threading.Condition(self._lock)
        self._position = 0
        self._loaded: dict[int, dict[Holdings, list[parts.AnyShard]]] = {}
        self._copy, self._shard = divmod(self._index, config.shards)
        self._drift = Drift(self.holdings[self._copy, self._shard]) if config.copies > 1 else None
        hosts_master = config.copies > 1 and self._copy == 0
        self._master = Master(self.holdings[config.master, self._shard], config.copies) if hosts_master else None
        self._exchanged_at = 0
        self._link_to_master: Link | None = None

    def answer(
        self, holdings: Holdings, member: int, request: queries.Request, inputs: list[Bytes], outputs: list[Bytes]
    ) -> tuple[Reply, Arrays]:
        query = request.query
        with self._lock:
            while self._position < request.need:
                self._advanced.wait()
            start = time.perf_counter()
            try:
                if self._master and isinstance(query, queries.Exchange):
                    reply, extras = self._meet_copy(self._master, query, inputs)
                else:
                    reply, extras = holdings.answer(member, query, inputs, outputs)
            except Exception as error:
                reply, extras = Reply(failure=Failure.of(error)), []
            if holdings.notices:
                reply.notice = holdings.notices.pop(member, None)
            if isinstance(query, queries.Stage):
                self._recorder.count("bytes_in", sum(map(len, inputs)))
            elif outputs:
                skipped = sum(len(outputs[number]) for number in reply.skipped) if reply.skipped else 0
                self._recorder.count("bytes_out", sum(map(len, outputs)) - skipped)
                self._recorder.span("server.pull", start, time.perf_counter())
        return reply, extras

    def apply(self, entry: control.Entry) -> control.Done | None:
        with self._lock:
            now = self._position + 1
            done = self._apply(entry, now)
            self._position = now
            self._advanced.notify_all()
        return done

    def note_sizes(self) -> None:
        with self._lock:
            self._note_sizes()

    def _apply(self, entry: control.Entry, now: int) -> control.Done | None:
        everything = self.holdings.values()
        match entry:
            case control.Round():
                for (copy, _), holdings in self.holdings.items():
                    if copy == entry.copy:
                        holdings.apply_round(entry, now)
            case control.Configure():
                for holdings in everything:
                    for name, change in entry.changes.items():
                        holdings.parameters[name].configure(change)
            case control.Perform():
                for holdings in everything:
                    holdings.perform(entry.key, now)
            case control.Discard():
                for holdings in everything:
                    holdings.discard(entry.key)
            case control.Forget():
                for holdings in everything:
                    holdings.forget(entry)
            case control.Install():
                for holdings, shards in self._loaded.pop(entry.load, {}).items():
                    holdings.install(shards if entry.wanted else [], now)
            case control.Reconcile():
                self._reconcile(entry.copy, now)
            case control.Publish():
                self._accept_code(entry)
            case control.Confirm():
                self._note_sizes()
                return control.Done(now, None, [])
            case control.Save() | control.Load():
                try:
                    return control.Done(
                        now, None, self._save(entry, now) if isinstance(entry, control.Save) else self._load(entry, now)
                    )
                except (CheckpointError, MemoryError) as error:
                    return control.Done(now, Failure.of(error), [])
        return None

    def _note_sizes(self) -> None:
        for name in next(iter(self.holdings.values())).parameters:
            self._recorder.hold(name, sum(holdings.parameters[name].nbytes for holdings in self.holdings.values()))

    def _save(self, entry: control.Save, now: int) -> list[control.SavedParameter]:
        mine = (self.holdings[0, shard] for shard, writer in enumerate(entry.writers) if writer == self._index)
        folder = Path(entry.folder)
        return [saved for each in mine for saved in parts.write(folder, [*each.parameters.values()], each.shard, now)]

    def _load(self, entry: control.Load, now: int) -> list[control.SavedParameter]:
        folder = Path(entry.folder)
        self._loaded[now] = {
            each: [parts.read(folder, saved, entry.shards, each.shard, each.shards, now) for saved in entry.parameters]
            for each in self.holdings.values()
        }
        return []

    def _accept_code(self, entry: control.Publish) -> None:
        credentials, signed = (
            self._member.endpoint.credentials,
            (entry.key.encode(), entry.pickled, entry.problem.encode()),
        )
        if credentials.driver_key and hmac.compare_digest(credentials.sign(*signed), entry.signature):
            _code.receive(entry.key, entry.problem or entry.pickled)
            for holdings in self.holdings.values():  # the values that a rule uses may have changed
                for shard in holdings.parameters.values():
                    if shard.spec.rule.code == entry.key:
                        shard.configure(Change({}))

    def _reconcile(self, copy: int, now: int) -> None:
        if copy == self._copy and self._drift:
            changes = self._drift.take_changes()
            news = self._master.exchange(copy, changes, now) if self._master else self._ask_master(changes, now)
            self._drift.adopt(news, now)
        elif self._master:  # the master changes at this position of the log, and no other
            self._advanced.wait_for(lambda: self._exchanged_at == now)

    def _ask_master(self, changes: Values, now: int) -> Values:
        member, server = self._member, self._config.holders(self._config.master, self._shard)[0]
        arrays = [Buffer(array) for pair in changes.values() for array in pair]
        ask = Ask(self._shard, queries.Exchange(self._copy, list(changes)), arrays)
        member.wait_for_servers()
        try:
            if not self._link_to_master and (address := member.servers[server]):
                attach = queries.Attach(member.joined.member, self._config.master, self._shard)
                watch = functools.partial(member.watch, server=server)
                self._link_to_master = Link(
                    address, attach, member.endpoint.credentials, self._config.timeout, None, watch
                )
            if not self._link_to_master:
                raise ConnectionError("it is lost")
            self._link_to_master.send(ask, now - 1)
            reply, extras = self._link_to_master.receive(ask)
        except OSError as error:
            member.wait_for(
                lambda: False, self._config.timeout
            )  # so that the coordinator names the server that failed first
            raise ClusterLost(f"cannot reach the master copy on server {server}: {error}") from None
        if reply.failure:
            raise reply.failure.exception()
        return dict(zip(reply.names, typed(extras), strict=True))

    def _meet_copy(self, master: Master, query: queries.Exchange, inputs: list[Bytes]) -> tuple[Reply, Arrays]:
        now = self._position + 1
        news = master.exchange(query.copy, dict(zip(query.names, typed(inputs), strict=True)), now)
        self._exchanged_at = now
        self._advanced.notify_all()
        return Reply(names=list(news)), [array for pair in news.values() for array in pair]
