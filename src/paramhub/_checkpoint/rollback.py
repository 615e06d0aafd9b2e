"""Takes a folder of checkpoints back to an earlier state. What came later is moved aside."""

import contextlib
import itertools
from typing import NamedTuple

from paramhub._checkpoint import layout, manifest, reading, storage
from paramhub._checkpoint.claim import Claim
from paramhub._checkpoint.manifest import MANIFEST
from paramhub._checkpoint.storage import join, naming, shown
from paramhub._core.errors import CheckpointError

SET_ASIDE = "set-aside"


class RolledBack(NamedTuple):
    round: int
    moved: int  # checkpoints and deltas
    folder: str  # that they are in now


def roll_back(root: str, round: int) -> RolledBack:
    """Moves the newest first, so that the folder has a whole state at every moment, for followers and after a crash."""
    if not layout.checkpoints(root):
        raise CheckpointError(f"{shown(root)} is no folder of checkpoints")
    with contextlib.closing(Claim(root)):
        earlier = [path for path in layout.checkpoints(root, through=round) if layout.is_finished(path)]
        if not earlier or not (model := manifest.read(earlier[-1])):
            oldest = next((path.rpartition("/")[2] for path in map(shown, layout.checkpoints(root))), "none")
            raise CheckpointError(f"{shown(root)} has no state at or before round {round:,}; its oldest is {oldest}")
        manifest.check_files(earlier[-1], model)
        reached, last_delta = _last_state(root, reading.Save(earlier[-1], model), round)
        names = [layout.checkpoint_name(each) for each in reversed(layout.rounds(root)) if each > model.round]
        names += [layout.delta_name(number) for number in reversed(layout.delta_numbers(root)) if number > last_delta]
        with naming(root, "roll back"):
            taken = storage.at(root).names(join(root, SET_ASIDE))
            target = join(root, SET_ASIDE, next(str(each) for each in itertools.count(1) if str(each) not in taken))
            for name in names:
                storage.at(root).move_tree(join(root, name), join(target, name), MANIFEST)
        return RolledBack(reached, len(names), target)


def _last_state(root: str, checkpoint: reading.Save, round: int) -> tuple[int, int]:
    """The round that a checkpoint's deltas reach without passing `round`, and the number of the last of them."""
    reached, state = checkpoint.model.round, checkpoint.model.lineage
    number = state.deltas if state else 0
    with contextlib.suppress(CheckpointError):  # No state behind a damaged delta can be reached.
        while state and (delta := reading.read_delta(root, number + 1)):
            if reading.applies(delta, state):
                if delta.model.round > round:
                    break
                manifest.check_files(delta.path, delta.model)
                reached, state = delta.model.round, delta.model.lineage
            number += 1
    return reached, number
