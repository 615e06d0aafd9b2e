"""The files of one `worker.batches` loop. Each row group that is not finished is one number of its `TaskSet`.

The numbers last for one run. What is saved is how many rows of each group are done, by the key of its file.
"""

import random
import struct

from msgspec import Struct

from paramhub._protocol.control import OpenFiles, Piece
from paramhub._protocol.saved import FileProgress

_WINDOW = 64  # A shuffle mixes the groups of this many files at a time, so few files are ever done in part.


class Files(Struct):
    finished: bytes = b""  # the keys of the files that are done
    begun: dict[int, list[int]] = {}  # as in `FileProgress`
    sizes: dict[int, list[int]] = {}  # the rows of each group, for the unfinished files that this run has opened
    first: int = 0  # the number of the first of `pieces`
    pieces: list[tuple[int, int, bool]] = []  # each a file, a group, and whether its rows are shuffled

    @classmethod
    def restore(cls, progress: FileProgress) -> "Files":
        return cls(progress.finished, {key: list(rows) for key, rows in progress.begun.items()})

    def add(self, opening: OpenFiles, seed: int) -> int:
        """Gives numbers to the groups of the files that are new to this run, and returns how many those are."""
        finished = {key for (key,) in struct.iter_unpack("<q", self.finished)}
        new = {key: rows for key, rows in opening.files if key not in finished and key not in self.sizes and any(rows)}
        if any(len(self.begun.get(key, rows)) != len(rows) for key, rows in new.items()):
            raise ValueError(f"a file of {opening.name!r} has changed its row groups since the loop over it began")
        keys, shuffler, before = list(new), random.Random(f"{seed} {opening.name}"), len(self.pieces)
        if opening.shuffle:
            shuffler.shuffle(keys)
        self.sizes |= new
        for start in range(0, len(keys), _WINDOW):
            window = [
                (key, group, done < 0 if done else opening.shuffle)
                for key in keys[start : start + _WINDOW]
                for group, done in enumerate(self.begun.get(key) or [0] * len(new[key]))
                if abs(done) < new[key][group]
            ]
            if opening.shuffle:
                shuffler.shuffle(window)
            self.pieces += window
        return len(self.pieces) - before

    def piece(self, number: int) -> Piece:
        key, group, shuffled = self.pieces[number - self.first]
        return Piece(key, group, abs(self.begun[key][group]) if key in self.begun else 0, shuffled)

    def advance(self, number: int, rows: int | None = None) -> None:
        """Notes that the first `rows` of a group are done or, with None, all."""
        key, group, shuffled = self.pieces[number - self.first]
        sizes = self.sizes[key]
        done = self.begun.setdefault(key, [0] * len(sizes))
        done[group] = (sizes[group] if rows is None else min(rows, sizes[group] - 1)) * (-1 if shuffled else 1)
        if rows is None and list(map(abs, done)) == sizes:
            del self.begun[key], self.sizes[key]
            self.finished += struct.pack("<q", key)
            if not self.sizes:  # In order, the keys are equal for each epoch over the same files, and are saved once.
                self.first, self.pieces = self.first + len(self.pieces), []
                self.finished = b"".join(sorted(self.finished[at : at + 8] for at in range(0, len(self.finished), 8)))


def progress_of(by_name: dict[str, Files]) -> list[FileProgress]:
    progress: dict[object, FileProgress] = {}
    for name, files in by_name.items():
        begun = {key: list(rows) for key, rows in files.begun.items()}
        progress.setdefault(name if begun else files.finished, FileProgress([], files.finished, begun)).names.append(
            name
        )
    return list(progress.values())
