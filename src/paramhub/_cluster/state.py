"""Where the coordinator's journal lies: in memory that the driver holds, or in the folder of `serve --state`."""

import contextlib
import fcntl
import logging
import os
import time
from pathlib import Path

from paramhub._checkpoint import folder
from paramhub._coordinator.coordinator import Coordinator
from paramhub._coordinator.journal import Journal
from paramhub._coordinator.state import State
from paramhub._transport import memfd
from paramhub._transport.credentials import PROTOCOL

_log = logging.getLogger("paramhub.serve")
_LOCK_SECONDS = 3.0  # A killed process may need this long to free its memory, and only then drops its lock.


def file_in_memory(opened: contextlib.ExitStack) -> int:
    """A file with no name for the journal, which `opened` closes."""
    file = memfd.create("journal")
    opened.callback(os.close, file)
    return file


class StateFolder:
    """The journal's two files, and a note of the port that the members will call again, and of their origin.

    The coordinator inherits the lock with the files, so a new one cannot start while an old one could still write.
    """

    def __init__(self, path: Path) -> None:
        path = Path(folder.absolute(path))  # This refuses a URL, as the journal must be on a local disk.
        self._path, self._note = path, path / "started"
        path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as opened:
            first, second = (os.open(path / f"journal-{each}", os.O_RDWR | os.O_CREAT, 0o600) for each in (0, 1))
            self.journal = first, second
            opened.callback(self.close)
            self._lock()
            opened.pop_all()

    def recover(self, first: State) -> int | None:
        """The cluster's port, if the journal is of one that goes on. Otherwise it is emptied, for a new cluster."""
        port, _, origin = self._note.read_text(errors="replace").partition(" ") if self._note.exists() else ("", "", "")
        if origin == _origin() and port.isdecimal():
            if (state := self._replay()) and state.servers.ready and not state.members.lost:
                self._require_same(state, first)
                return int(port)
        elif any(os.fstat(file).st_size for file in self.journal):
            _log.warning(
                "the journal in %s is from another boot, machine or release, so a new cluster starts", self._path
            )
        for file in self.journal:
            os.ftruncate(file, 0)
        return None

    def keep_port(self, port: int) -> None:
        draft = self._note.with_suffix(".new")
        draft.write_text(f"{port} {_origin()}")
        draft.replace(self._note)

    def close(self) -> None:
        for file in self.journal:
            os.close(file)

    def _replay(self) -> State | None:
        try:
            found = Journal(self.journal).recover()
        except ValueError as error:
            raise ValueError(f"{error}; remove {self._path} to start a new cluster") from None
        if not found:
            return None
        coordinator = Coordinator(found[0])
        for now, input in found[1]:
            coordinator.handle(input, now)
        return coordinator.state

    def _lock(self) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return fcntl.flock(self.journal[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise ValueError(f"another `paramhub serve` keeps its state in {self._path}") from None
                time.sleep(0.02)

    def _require_same(self, old: State, new: State) -> None:
        names = old.config.__struct_fields__
        pairs = [(name, getattr(old.config, name), getattr(new.config, name)) for name in names]
        for name, was, now in [*pairs, ("checkpoints", old.saves.policy, new.saves.policy)]:
            if was != now:
                raise ValueError(
                    f"the cluster in {self._path} has {name}={was}, not {now}; give the options that it was started "
                    "with, or remove that folder to start a new cluster"
                )


def _origin() -> str:
    """A journal serves only in its own boot, as it is not synced, and only for processes of its own protocol."""
    return f"{PROTOCOL} {Path('/proc/sys/kernel/random/boot_id').read_text()}"
