"""What must hold of the servers' replicas when a job has ended, and of every save."""

from paramhub._store.snapshot import Snapshot
from simulation.reference import TOTAL, whole
from simulation.scheduler import Violation


def contents(shards):
    """All that some shards hold, with the optimiser's state, the ages of rows and the ids that are not admitted yet."""
    snapshot, found, names = Snapshot(shards), {}, list(shards)
    for spec, rounds in zip(snapshot.specs, snapshot.rounds, strict=True):
        found[spec.name, "settings"] = spec.rule.settings, rounds
    while part := snapshot.next_part():
        found |= _items(names[part[0]], part[1])
    return found


def _items(name, part):
    if "start" in part:
        key = next(key for key in part if key != "start")
        values, start = part[key], int(part["start"][0])
        if name == TOTAL:
            return {(name, key): values.tolist()}
        block = 16384 * (1 if key == "values" else 2)
        return {(name, key, start + at): values[at : at + block].tobytes() for at in range(0, len(values), block)}
    prefix = "waiting_" if "waiting_ids" in part else ""
    ids, rows = part[prefix + "ids"].tolist(), part[prefix + "rows"].tolist()
    if "state" in part:
        rows = [row + state for row, state in zip(rows, part["state"].tolist(), strict=True)]
    ages = part[prefix + "ages"].tolist() if prefix + "ages" in part else [0] * len(ids)
    return {(name, prefix + "row", key): (row, age) for key, row, age in zip(ids, rows, ages, strict=True)}


def counters(found):
    """The part of `contents` that the reference follows."""
    values = {key[2]: value[0][0] for key, value in found.items() if key[:2] == ("ledger", "row")}
    return values | ({TOTAL: whole(total[0])} if any(total := found.get((TOTAL, "values"), ())) else {})


def require_equal(found, expected, what):
    if found != expected:
        keys = [key for key in found | expected if found.get(key) != expected.get(key)]
        raise Violation(f"{what}: " + ", ".join(f"{k}: {found.get(k)!r:.90} != {expected.get(k)!r:.90}" for k in keys))


def check_replicas(map, states, reference):
    """Returns the contents of the whole model. `states` has each server's, by its index."""
    models = [{} for _ in range(len(map.replica_servers) // map.shards)]
    for partition, replicas in enumerate(map.replica_servers):
        replicas = [states[index].replicas[partition] for index in replicas]
        first, *others = (contents(replica.parameters.by_name) for replica in replicas)
        for other in others:
            require_equal(other, first, f"the replicas of partition {partition} differ")
        if staged := [key for replica in replicas for key in replica.staged]:
            raise Violation(f"{staged} stay staged for ever")
        model = models[partition // map.shards]
        require_equal(first | model, model | first, "the shards of a parameter differ")
        model |= first
    for model in models:
        require_equal(counters(model), reference.now.values, "the servers differ from the reference")
    return models[-1]


def check_save(model, files, position, reference, drops_steps):
    """A save holds the state at its snapshot's position, or the changes that lead there."""
    partial = {each.spec.name for each in model.parameters if each.partial}
    # The first delta after a resume starts from the last history's state, which is this one's first.
    since = model.lineage.since if partial and model.lineage.since_history == model.lineage.history else 0
    before = reference.at(since).values
    values = {key: value for key, value in before.items() if (TOTAL if key == TOTAL else "ledger") in partial}
    for name, part in files:
        if name == "ledger" and "deleted" in part:
            values = {key: value for key, value in values.items() if key not in part["deleted"].tolist()}
        elif name in ("ledger", TOTAL) and "waiting_deleted" not in part:
            values |= counters(_items(name, part))
    expected, done = reference.at(position).values, reference.at(position).done
    require_equal(values, expected, f"the save of position {position} is wrong")
    saved = {(name, number) for name, each in model.tasks.items() for number in _numbers_done(each)}
    if not model.tasks:
        saved = {(rank, step) for rank, steps in enumerate(model.steps) for step in range(steps)}
    if saved != done and not (drops_steps and not model.tasks and saved > done):
        raise Violation(f"the save of position {position} has {sorted(saved)} as done, not {sorted(done)}")


def _numbers_done(progress):
    yield from (number for start, stop in progress.done for number in range(start, stop))
    for stripe, ranges in enumerate(progress.stripes):
        yield from (stripe + len(progress.stripes) * k for start, stop in ranges for k in range(start, stop))
