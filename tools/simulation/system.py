"""Puts the simulated threads, clock, sockets, memory and disks in place of the real ones, for good.

All else that runs is paramhub's own code: the coordinator's service and journal, servers, memberships and workers.
"""

import atexit
import errno
import logging
import math
import os
import secrets
import socket
import sys
import threading
import time
from types import SimpleNamespace

from greenlet import getcurrent

from paramhub._checkpoint import parts
from paramhub._client import models, rounded_pushes, tensor_pushes, uploader, worker  # noqa: F401
from paramhub._coordinator import disk, journal, loop, service
from paramhub._core import memory
from paramhub._protocol import control
from paramhub._server import fast_path, outbox, reads
from paramhub._server import service as server  # noqa: F401
from paramhub._server.state import ServerState
from paramhub._stats import Record, Recorder
from paramhub._store import applying, cores, pager, spill_file, table
from paramhub._transport import endpoint, heartbeat, link, sockets
from simulation import network, scheduler
from simulation.scheduler import Violation, sleep, world

_PACKAGES = ("paramhub._transport.", "paramhub._client.", "paramhub._server.", "paramhub._coordinator.")
_NO_RECORD = Record()
_SMALL_SIZES = {
    "PIECE": (8192, link, outbox, reads, uploader),
    "WORTH_STREAMING": (4096, reads),
    "WORTH_UPLOADING": (4096, rounded_pushes, tensor_pushes),
    "_FEW_VALUES": (1024, reads),
    "_WORTH_DEFERRING": (1024, applying),
    "_GRAIN": (4096, cores),
}
_SIZES = [(each, name, getattr(each, name), small) for name, (small, *users) in _SMALL_SIZES.items() for each in users]
_BOOT_CLOCK = {"clock_gettime": lambda clock: world.now, "CLOCK_BOOTTIME": time.CLOCK_BOOTTIME}


def _nothing(*args, **kwargs):
    pass


class _NoRecorder:
    __init__ = span = count = hold = _nothing
    traffic = SimpleNamespace(count=_nothing)

    def drain(self):
        return _NO_RECORD


class _Log(logging.Handler):
    def emit(self, record):
        world.note("logs:", record.getMessage())
        if record.levelno >= logging.ERROR:
            world.fail(Violation(record.getMessage()))


def _spare_memory():
    return memory.Spare(0 if world.now < world.process.no_memory_until else math.inf, "its host's memory")


def _write_journal(file, data, offset):
    """A full disk takes the first half of a record, and then fails."""
    if world.now < world.journal_full_until:
        os.pwrite(file, data[: len(data) // 2], offset)
        _make_room_in_journal()
    return os.pwrite(file, data, offset)


def _spill(file, data, offset):
    """While a server lacks memory, its disk is full too."""
    if world.now < world.process.no_memory_until:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    world.run_under_way.counts["segments spilled"] += 1
    return os.pwrite(file, data, offset)


def _make_room_in_journal(*_):
    if world.now < world.journal_full_until:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def use_small_pieces(wanted):
    """Makes a tensor of 64 kB large enough to be uploaded, streamed, and read while its round is applied."""
    for module, name, real, small in _SIZES:
        setattr(module, name, small if wanted else real)


def _finish_round_later(state, finish=ServerState.finish_round):
    world.run_under_way.counts["rounds read in pieces"] += 1
    sleep(world.log_uniform(1e-4, 0.03))
    finish(state)


def _counted(function, what):
    def call(*args):
        world.run_under_way.counts[what] += 1
        return function(*args)

    return call


def substitute(coordinator):
    """`coordinator` is the subclass of the real one through which a run watches it."""
    substitutes = (
        (time, SimpleNamespace(time=_now, monotonic=_now, perf_counter=_now, sleep=sleep, **_BOOT_CLOCK)),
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
                current_thread=lambda: getcurrent().thread,
            ),
        ),
        (sockets.dial, network.dial),
        (sockets.bind, lambda address: network.Listener()),
        (sockets.bind_local, lambda: (network.Listener(), "")),
        (sockets.host_towards, lambda address: "host"),
        (sockets.is_nearby, lambda sock: world.process.pid % 3 != 0),
        (sockets.Acceptor, network.Acceptor),
        (endpoint.this_process, lambda: control.Process("host", world.process.pid)),
        (heartbeat.prepare, _nothing),
        (heartbeat.start, network.start_heartbeat),
        (loop.Loop, network.Loop),
        (Recorder, _NoRecorder),
        # Most servers have the kernel for prepared requests from the start, whatever this machine has compiled.
        (fast_path.is_compiled, lambda kernel: world.process.pid % 4 != 0),
        (service.Coordinator, coordinator),
    )
    by_id = {id(real): simulated for real, simulated in substitutes}
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            vars(module).update({key: by_id[id(value)] for key, value in vars(module).items() if id(value) in by_id})
    parts.write = lambda *args: world.run_under_way.disk.write_parts(*args)
    parts.read = lambda *args: world.run_under_way.disk.read_parts(*args)
    disk.perform = lambda *args: world.run_under_way.disk.perform(*args)
    journal.os = SimpleNamespace(**vars(os) | {"pwrite": _write_journal, "posix_fallocate": _make_room_in_journal})
    memory.resident, ServerState.finish_round = _spare_memory, _finish_round_later
    link.Link.upload = _counted(link.Link.upload, "pieces uploaded")
    outbox.Outbox._await_receipt = _counted(outbox.Outbox._await_receipt, "receipts for pieces of replies")
    cores.threads = lambda: 1  # Helpers would be real threads.
    # The jobs' tables are tiny. So their indexes do not count against the limit, and a file's segments hold few rows.
    pager.Pager.spare, table._LEAST_SPILLED, spill_file.SEGMENT = lambda self: math.inf, 1, 64
    spill_file.os = SimpleNamespace(**vars(os) | {"pwrite": _spill})
    logging.getLogger("paramhub").addHandler(_Log())
    logging.getLogger("paramhub").propagate = False


def _now():
    return world.now
