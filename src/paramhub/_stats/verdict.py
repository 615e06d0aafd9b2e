"""Says in plain words what held the workers up."""

from statistics import fmean, median
from typing import NamedTuple

from paramhub._stats.record import Key, Record
from paramhub._stats.units import duration, percent

COMPUTING: tuple[Key, ...] = ("worker.compute", "worker.local_update")
TRANSFERS: tuple[Key, ...] = ("worker.pull", "worker.push")
SERVING: tuple[Key, ...] = ("server.pull", "server.aggregate", "server.update")

_STANDS_OUT = 1.5  # times its peers
_COSTLY_WAIT = 0.2  # of the other workers' time
_MOSTLY_COMPUTING = 0.6  # of the workers' time
_SERVER_EXPLAINS = 0.5  # of the time in which a worker does not compute


class Verdict(NamedTuple):
    """The cause in a sentence, the figures behind it, what to try, and the process at fault if there is one."""

    cause: str
    evidence: str
    advice: str = ""
    culprit: str | None = None


class _Worker(NamedTuple):
    who: str
    steps: int
    computing: float
    transfers: float
    waiting: float

    @property
    def total(self) -> float:
        return self.computing + self.transfers + self.waiting

    @property
    def pace(self) -> float:
        return self.computing / self.steps


def judge(record: Record) -> Verdict:
    """Tries the causes in turn: a slow worker, computing, a busy server, the network, uneven steps."""
    workers = _workers(record)
    if not workers:
        return Verdict("No worker has recorded any time.", "Statistics appear once workers pull, push and step.")
    return _slow_worker(workers) or _computing(workers) or _busy_server(record, workers) or _in_between(workers)


def _workers(record: Record) -> list[_Worker]:
    waits = record.phases_of("worker.wait")  # one for each step, be it applied or dropped
    workers = (
        _Worker(
            who,
            waits[who].count if who in waits else 0,
            record.seconds(who, *COMPUTING),
            record.seconds(who, *TRANSFERS),
            record.seconds(who, "worker.wait"),
        )
        for who in record.processes("worker")
    )
    return [worker for worker in workers if worker.total > 0]


def _slow_worker(workers: list[_Worker]) -> Verdict | None:
    stepping = sorted((worker for worker in workers if worker.steps), key=lambda worker: worker.pace)
    if len(stepping) < 2:
        return None
    *others, slowest = stepping
    usual = median(worker.pace for worker in others)
    # No key has the time that the others spent at a barrier, or had already returned, while it still worked.
    idle = sum(max(slowest.total - worker.total, 0) for worker in others)
    total, waiting = idle + sum(worker.total for worker in others), idle + sum(worker.waiting for worker in others)
    # It is to blame only for as much of their waiting as its extra computing can explain.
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
