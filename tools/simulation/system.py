"""Puts the simulated threads, clock, sockets and disk in place of the real ones, for the rest of this process's life.

All else that runs is paramhub's own code: the coordinator's service and journal, servers, memberships and workers.
"""

import atexit
import logging
import secrets
import socket
import sys
import threading
import time
from types import SimpleNamespace

from greenlet import getcurrent
from msgspec import structs

from paramhub._checkpoint import parts
from paramhub._client import models, worker  # noqa: F401
from paramhub._coordinator import disk, loop, service
from paramhub._messages import control
from paramhub._messages.saved import Source
from paramhub._server import service as server  # noqa: F401
from paramhub._stats import Record, Recorder
from paramhub._store.shards import new_shard
from paramhub._wire import endpoint, heartbeat, sockets
from simulation import network, scheduler
from simulation.reference import TOTAL
from simulation.scheduler import Violation, sleep, world

_PACKAGES = ("paramhub._wire.", "paramhub._client.", "paramhub._server.", "paramhub._coordinator.")
_NO_RECORD = Record()


def _nothing(*args, **kwargs):
    pass


class _NoRecorder:
    __init__ = span = count = hold = _nothing

    def drain(self):
        return _NO_RECORD


class _Log(logging.Handler):
    def emit(self, record):
        world.note("logs:", record.getMessage())
        if record.levelno >= logging.ERROR:
            world.fail(Violation(record.getMessage()))


def _write_parts(folder, shard, parameters, its_parts):
    for number, part in its_parts:
        world.run_under_way.files[folder].append((parameters[number].spec.name, part))
        sleep(world.log_uniform(1e-3, 0.03))
    return parameters


def _read_parts(source, shard, shards):
    run, loaded = world.run_under_way, {}
    for saved in run.saved[0].parameters:
        if saved.spec.name in ("ledger", TOTAL):
            loaded[saved.spec.name] = new_shard(saved.spec, shard, shards)
            loaded[saved.spec.name].t = saved.rounds
    for name, part in run.files[source.parts]:
        if name in loaded:
            loaded[name].restore(part)
    return list(loaded.values())


def _perform_on_disk(number, job):
    sleep(world.log_uniform(1e-3, 0.05))
    if isinstance(job, disk.FinishSave):
        world.run_under_way.check_save(job.model)
    if isinstance(job, control.LoadModel):  # Only the counters are loaded, so that the learned bits stay comparable.
        model, _ = world.run_under_way.saved
        wanted = [each for each in model.parameters if each.spec.name in ("ledger", TOTAL)]
        return disk.DiskDone(number, found=(Source(job.path, model.parts), structs.replace(model, parameters=wanted)))
    return disk.DiskDone(number, parts_folder=job.parts if isinstance(job, disk.BeginSave) else "")


def substitute(coordinator):
    """`coordinator` is the subclass of the real one through which a run watches it."""
    substitutes = (
        (time, SimpleNamespace(time=_now, monotonic=_now, perf_counter=_now, sleep=sleep)),
        (secrets, SimpleNamespace(randbits=lambda bits: world.process.pid - 1)),  # A member's number is its pid.
        (atexit, SimpleNamespace(register=_nothing, unregister=_nothing)),
        (socket, SimpleNamespace(**vars(socket) | {"socket": network.AnySocket})),
        (
            threading,
            SimpleNamespace(
                Thread=scheduler.Thread,
                Lock=scheduler.Lock,
                RLock=scheduler.Lock,
                Condition=scheduler.Condition,
                get_ident=lambda: id(getcurrent()),
            ),
        ),
        (sockets.dial, network.dial),
        (sockets.bind, lambda address: network.Listener()),
        (sockets.bind_local, lambda: (network.Listener(), "")),
        (sockets.host_towards, lambda address: "host"),
        (sockets.Acceptor, network.Acceptor),
        (endpoint.this_process, lambda: control.Process("host", world.process.pid)),
        (heartbeat.prepare, _nothing),
        (heartbeat.start, network.start_heartbeat),
        (loop.Loop, network.Loop),
        (Recorder, _NoRecorder),
        (service.Coordinator, coordinator),
        (disk.perform, _perform_on_disk),
    )
    by_id = {id(real): simulated for real, simulated in substitutes}
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            vars(module).update({key: by_id[id(value)] for key, value in vars(module).items() if id(value) in by_id})
    parts.write, parts.read = _write_parts, _read_parts
    logging.getLogger("paramhub").addHandler(_Log())
    logging.getLogger("paramhub").propagate = False


def _now():
    return world.now
