"""What one part of the coordinator tells the others.

A part appends an event to the shared queue and goes on. The `Coordinator` hands each event to the part that it concerns
before it finishes with the current input, so no event is ever part of the journalled state.
"""

import collections
from typing import NamedTuple

from paramhub._protocol import control
from paramhub._protocol.base import Message


class SendStats(Message, frozen=True):
    """After the poll, the call is answered with the cluster's statistics."""


class SaveFirst(Message, frozen=True):
    """After the poll, a checkpoint is written, and only then is the call answered."""


# An `Unreachable` is judged again, now that its servers have answered or are gone.
AfterPoll = control.Answer | SendStats | SaveFirst | control.Unreachable


class Polled(NamedTuple):
    """Every member of a poll has answered or is gone."""

    call: control.CallId
    then: AfterPoll


class ServerLost(NamedTuple):
    server: int
    cause: str
    no_room: bool  # The server never ran, as the engine had no slot for it.


class MapSwitched:
    """A new shard map has taken effect."""


class ParametersLoaded(NamedTuple):
    """A load has added parameters to the catalog."""

    call: control.CallId | None


class Called(NamedTuple):
    """The coordinator makes this call to itself, for the ranks that a barrier has released."""

    call: control.Call


Event = Polled | ServerLost | MapSwitched | ParametersLoaded | Called
Events = collections.deque[Event]
