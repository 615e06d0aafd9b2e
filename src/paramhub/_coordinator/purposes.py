"""What a barrier does for its ranks when it opens: it gathers their arrays, or has the model saved or loaded."""

import hashlib

from paramhub._coordinator.events import Called
from paramhub._coordinator.ranks import Rank, RunState
from paramhub._coordinator.set_up import SetUpRecord
from paramhub._coordinator.shared import Shared
from paramhub._core.errors import Failure
from paramhub._protocol import control


class Purposes:
    def __init__(self, run: RunState, shared: Shared, set_up: SetUpRecord) -> None:
        self._run, self._set_up, self._log, self._members = run, set_up, shared.log, shared.members
        self._events, self._outbox = shared.events, shared.outbox

    def fulfil(self, ranks: list[Rank], point: control.Point, is_late: bool) -> control.Answer | None:
        """Returns the answer for all these ranks. With None, they get that of the save or the load."""
        calls = dict.fromkeys(_call_of(rank.purpose) for rank in ranks)
        if len(calls) > 1:
            text = f"the workers have made different calls at one barrier: {' and '.join(calls)}"
            return Failure.of(ValueError(text))
        if not (purpose := ranks[0].purpose):
            return self._log.reached()
        if is_late:
            return self._log.reached(applied=False)
        if isinstance(purpose, control.Gather):
            all_data = (rank.purpose.data for rank in ranks if isinstance(rank.purpose, control.Gather))
            return self._log.reached(gathered=[data for data in all_data if data is not None])
        leader, *riders = (rank.waiting for rank in ranks if rank.waiting)
        if purpose.load:
            digest = hashlib.sha256(repr(point).encode()).hexdigest()[:16]
            note = control.SetUpCall(f"saved/{purpose.name}", digest, False)
            if self._set_up.has(note, 0) and all(rank.repeats_set_up for rank in ranks):
                text = (
                    f"{_call_of(purpose)} was made before the restart, and is not repeated, as that would undo training"
                )
                self._outbox.warnings.append(text)
                return self._log.reached(applied=False)
            self._run.restoring = leader, note
        for rank in ranks:
            rank.waiting = None
        self._members.share_answer(leader, riders)
        self._events.append(Called(control.Call(leader, purpose)))
        return None

    def loaded(self, call: control.CallId | None) -> None:
        if self._run.restoring and self._run.restoring[0] == call:
            self._set_up.is_due(self._run.restoring[1], 0, 0, False, self._log.state.round)


def _call_of(purpose: control.Gather | control.UseSaved | None) -> str:
    if isinstance(purpose, control.UseSaved):
        return f"worker.{'load' if purpose.load else 'save'}({purpose.name!r})"
    if isinstance(purpose, control.Gather):
        return "worker.all_gather" if purpose.root is None else f"worker.broadcast from rank {purpose.root}"
    return "worker.barrier"
