"""The connection between a fit's driver and each of its workers, for what is no parameter: data, progress, epochs.

It has secrets of its own, which only this fit's workers get. Workers send typed messages. The driver answers with
signed pickles, whose arrays follow as their own bytes.
"""

import contextlib
import hmac
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from paramhub._errors import AuthenticationError
from paramhub._fit.examples import Examples
from paramhub._fit.schedule import Schedule
from paramhub._store.arrays import Floats
from paramhub._wire.channel import Channel
from paramhub._wire.credentials import Credentials


class Hello(msgspec.Struct, tag=True):
    """Answered with a `Delivery`."""

    rank: int


class Ready(msgspec.Struct, tag=True):
    """Answered with a `Start`, once all are ready. `steps` were committed before a resume."""

    rank: int
    examples: int
    steps: int


class Done(msgspec.Struct, tag=True):
    """More batches have run. It gets no answer."""

    batches: int


class EpochEnded(msgspec.Struct, tag=True):
    """Answered with None, once the model is validated."""


Message = Hello | Ready | Done | EpochEnded


class Delivery(NamedTuple):
    part: Examples | None
    initial: list[Floats] | None  # for rank 0


class Start(NamedTuple):
    schedule: Schedule
    stale: list[str]  # tensors that hold something else than the initial model


class _Parcel(msgspec.Struct):
    signature: bytes
    sizes: list[int]  # of the pickle, and then of each array


class Hangup(Exception):
    """The other end is gone. Unlike an `OSError`, it cannot come from a user's code."""


_messages, _parcels = msgspec.msgpack.Decoder(Message), msgspec.msgpack.Decoder(_Parcel)


class Line:
    def __init__(self, channel: Channel, credentials: Credentials) -> None:
        self._channel, self._credentials = channel, credentials

    def tell(self, message: Message) -> None:
        with _hanging_up():
            self._channel.send(message)

    def ask(self, message: Message) -> Any:
        self.tell(message)
        with _hanging_up():
            parcel = self._channel.receive(_parcels)
            pickled, *buffers = pieces = [np.empty(size, np.uint8) for size in parcel.sizes]
            for piece in pieces:
                self._channel.receive_into(piece)
        if not hmac.compare_digest(self._credentials.sign(pickled.tobytes()), parcel.signature):
            raise AuthenticationError("a message from fit's driver was altered on its way")
        return pickle.loads(pickled.data, buffers=buffers)

    def listen(self) -> Message:
        with _hanging_up():
            message: Message = self._channel.receive(_messages)
        return message

    def answer(self, value: Delivery | Start | None) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        pieces = [np.frombuffer(view, np.uint8) for view in (memoryview(pickled), *(each.raw() for each in buffers))]
        with _hanging_up():
            self._channel.send(_Parcel(self._credentials.sign(pickled), [len(piece) for piece in pieces]), pieces)


@contextlib.contextmanager
def _hanging_up() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Hangup(str(error)) from error
