"""Says in plain words what held the workers up."""

from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from paramhub._stats.phase import MAX_SLICES, Floats
from paramhub._stats.record import Key, Record
from paramhub._stats.units import duration, percent

COMPUTING: tuple[Key, ...] = ("worker.compute", "worker.local_update")
TRANSFERS: tuple[Key, ...] = ("worker.pull", "worker.push")
SERVING: tuple[Key, ...] = ("server.pull", "server.aggregate", "server.update")

_STANDS_OUT = 1.5  # A process stands out if it takes this many times as long as its peers.
_COSTLY_WAIT = 0.2  # This is a share of the other workers' time.
_MOSTLY_COMPILING = 0.5  # This is a share of the workers' time.
_NOTABLE_COMPILING = 0.05  # So is this.
_MOSTLY_COMPUTING = 0.6  # This is a share of the workers' time.
_SERVER_EXPLAINS = 0.5  # This is a share of the time in which a worker does not compute.
_MANY_PULLS = 4  # in a step, and of as many tables


class Verdict(NamedTuple):
    """The cause in a sentence, the figures behind it, what to try, and the process at fault if there is one."""

    cause: str
    evidence: str
    advice: str = ""
    culprit: str | None = None


class _Worker(NamedTuple):
    """`compiling` includes the waits for others that compile, which are in neither `transfers` nor `waiting`."""

    who: str
    steps: int
    computing: float
    transfers: float
    waiting: float
    compiling: float

    @property
    def total(self) -> float:
        return self.computing + self.transfers + self.waiting

    @property
    def pace(self) -> float:
        return self.computing / self.steps


def judge(record: Record) -> Verdict:
    """Tries the causes in turn: compiling, a slow worker, computing, many pulls, a busy server, the network, waits."""
    workers = _workers(record)
    if not workers:
        return Verdict("No worker has recorded any time.", "Statistics appear once workers pull, push and step.")
    compiling = fmean(worker.compiling for worker in workers)
    share = compiling / (compiling + fmean(worker.total for worker in workers))
    if share >= _MOSTLY_COMPILING:
        return Verdict(
            "The time went to compiling.",
            f"A worker spent {duration(compiling)}, {percent(share)} of its time, compiling or loading code, "
            "or waiting for others to.",
            "That happens only at the start, and compiled code is kept on disk. Run again, or for longer.",
        )
    verdict = _slow_worker(workers) or _computing(workers)
    if many_pulls := _many_pulls(record, workers):
        verdict = verdict._replace(advice=f"{verdict.advice} {many_pulls.advice}") if verdict else many_pulls
    verdict = verdict or _busy_server(record, workers) or _in_between(workers)
    if share >= _NOTABLE_COMPILING:
        return verdict._replace(evidence=f"{verdict.evidence} This leaves out {duration(compiling)} of compiling.")
    return verdict


def _workers(record: Record) -> list[_Worker]:
    waits = record.phases_of("worker.wait")  # There is one wait for each step, be it applied or dropped.
    if not (window := record.extent()):
        return []
    edges = np.linspace(*window, 2 * MAX_SLICES + 1)

    def spent(who: str, *keys: Key) -> Floats:
        phases = (phase.seconds_between(edges) for key, phase in record.phases.get(who, {}).items() if key in keys)
        return sum(phases, np.zeros(len(edges) - 1))

    by_servers = sum(spent(who, "server.compile") for who in record.processes("server"))
    by_workers = sum(spent(who, "worker.compile") for who in record.processes("worker"))
    workers = []
    for who in record.processes("worker"):
        # Moment by moment, a transfer may be held up by a server that compiles, and a wait by any other process.
        in_transfers = np.minimum(spent(who, *TRANSFERS), by_servers)
        by_others = by_servers - in_transfers + by_workers - spent(who, "worker.compile")
        held_up = float(in_transfers.sum()), float(np.minimum(spent(who, "worker.wait"), by_others).sum())
        workers.append(
            _Worker(
                who,
                waits[who].count if who in waits else 0,
                record.seconds(who, *COMPUTING),
                max(record.seconds(who, *TRANSFERS) - held_up[0], 0),
                max(record.seconds(who, "worker.wait") - held_up[1], 0),
                record.seconds(who, "worker.compile") + sum(held_up),
            )
        )
    return [worker for worker in workers if worker.total + worker.compiling > 0]


def _slow_worker(workers: list[_Worker]) -> Verdict | None:
    stepping = sorted((worker for worker in workers if worker.steps), key=lambda worker: worker.pace)
    if len(stepping) < 2:
        return None
    *others, slowest = stepping
    usual = median(worker.pace for worker in others)
    # No key records the time that the others spent at a barrier, or had already returned, while this worker still
    # worked.
    idle = sum(max(slowest.total - worker.total, 0) for worker in others)
    total, waiting = idle + sum(worker.total for worker in others), idle + sum(worker.waiting for worker in others)
    # The slow worker is to blame only for as much of their waiting as its extra computing can explain.
    explained = min(waiting, (slowest.pace - usual) * slowest.steps * len(others))
    if slowest.pace < _STANDS_OUT * usual or explained < _COSTLY_WAIT * total:
        return None
    if idle > waiting / 2:
        advice = "Give it less work: the others ran out of theirs first."
    else:
        advice = "Give it less work, or go on without it: BSP(backups=1) or ASP()."
    return Verdict(
        f"The time went to waiting for a slow worker: {slowest.who}.",
        f"It computed for {duration(slowest.pace)} a step against {duration(usual)} for the others, "
        f"who spent {percent(waiting, total)} of their time waiting.",
        advice,
        slowest.who,
    )


def _computing(workers: list[_Worker]) -> Verdict | None:
    if sum(worker.computing for worker in workers) < _MOSTLY_COMPUTING * sum(worker.total for worker in workers):
        return None
    return Verdict(
        "The time went to the workers' own computing.",
        _shares(workers),
        "Faster training code or more workers would help most.",
    )


def _many_pulls(record: Record, workers: list[_Worker]) -> Verdict | None:
    steps, pulls = sum(worker.steps for worker in workers), sum(each.pulls for each in record.traffic.values())
    if not steps or len(record.traffic) < _MANY_PULLS or round(pulls / steps) < _MANY_PULLS:
        return None
    return Verdict(
        "The time went to many separate pulls.",
        f"A step pulls {pulls / steps:.0f} times, and waits for the servers each time. {_shares(workers)}",
        "Read the tables with one request: put their modules in an EmbeddingCollection, or use worker.pull.",
    )


def _busy_server(record: Record, workers: list[_Worker]) -> Verdict | None:
    loads = sorted((record.seconds(who, *SERVING), who) for who in record.processes("server"))
    held_up = fmean(worker.transfers + worker.waiting for worker in workers)
    if not loads or loads[-1][0] < _SERVER_EXPLAINS * held_up:
        return None
    *others, (busiest, who) = loads
    cost = f"while a worker spent {duration(held_up)} of its {duration(fmean(w.total for w in workers))} not computing"
    if not others:
        return Verdict(
            f"The time went to a busy server: {who}.",
            f"It worked for {duration(busiest)}, {cost}.",
            "Add servers, or send fewer and larger steps.",
            who,
        )
    usual = median(load for load, _ in others)
    if busiest < _STANDS_OUT * usual:
        return Verdict(
            "The time went to busy servers.",
            f"The busiest worked for {duration(busiest)}, {cost}.",
            "Add servers, or send fewer and larger steps.",
        )
    return Verdict(
        f"The time went to a busy server: {who}.",
        f"It worked for {duration(busiest)} against {duration(usual)} for the others, {cost}.",
        'Spread the load: look for a table with placement="modulo", or a large tensor that one server holds whole.',
        who,
    )


def _in_between(workers: list[_Worker]) -> Verdict:
    if sum(worker.transfers for worker in workers) >= sum(worker.waiting for worker in workers):
        return Verdict(
            "The time went to the network: pulling and pushing.",
            f"{_shares(workers)} The servers' own work explains little of it.",
            "Use larger batches or local steps, so that fewer messages carry the same work.",
        )
    return Verdict(
        "The time went to waiting for rounds to close.",
        f"{_shares(workers)} No one worker or server explains it.",
        "If steps vary in length, try SSP(staleness=2); if they are very short, use larger batches.",
    )


def _shares(workers: list[_Worker]) -> str:
    total = sum(worker.total for worker in workers)
    return (
        f"Workers spent {percent(sum(worker.computing for worker in workers), total)} of their time computing, "
        f"{percent(sum(worker.transfers for worker in workers), total)} pulling and pushing, "
        f"and {percent(sum(worker.waiting for worker in workers), total)} waiting."
    )
