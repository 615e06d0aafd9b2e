"""The start of a local engine's process."""

import ctypes
import io
import os
import pickle
import signal
import socket
import sys

from paramhub._wire.channel import own

_PR_SET_PDEATHSIG = 1


def main() -> None:
    descriptor, parent = map(int, sys.argv[2:4])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that took effect
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a process that is stopped has no time to flush
    driver = own(socket.socket(fileno=descriptor))
    driver.set_inheritable(False)
    with driver.makefile("rb") as stream:
        sys.argv, job = pickle.load(stream)
    driver.sendall(pickle.dumps(pickle.loads(job)()))
