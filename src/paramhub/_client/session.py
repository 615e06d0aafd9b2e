"""What a `Table` or `Tensor` works through: a reader and, where it may change the model, an editor and a stepper."""

from collections.abc import Callable, Sequence
from typing import Protocol

from paramhub._client.editor import Editor
from paramhub._client.plan import ReadPlan, TensorRead
from paramhub._client.router import RequestBuilder
from paramhub._client.stepper import Stepper
from paramhub._core.code import Definition
from paramhub._core.spec import Change, Spec
from paramhub._transport.link import Response


class Reader(Protocol):
    """Read-only access to a model. `LocalReader` reads one in this process, and `ServerReader` one on servers."""

    may_move: bool  # whether a resize or a rebuild can move rows between two queries

    @property
    def shards(self) -> int: ...

    def names(self) -> list[str]: ...

    def find(self, name: str) -> Spec | None: ...

    def latest_round(self) -> int: ...

    def pull(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> None:
        """Fills the outputs of these reads."""

    def query(self, build: RequestBuilder, state: bool = False) -> list[Response]:
        """Sends any other query that changes nothing. With `state`, it goes to replicas with the optimiser's state."""

    def row_order(self, shard: int) -> object:
        """Returns a value that stays equal while this shard's rows keep their numbers. Call it after `query`."""


class Session:
    """A saved, followed or attached model has only a reader. The driver adds an editor, and a worker a stepper too."""

    def __init__(self, reader: Reader, editor: Editor | None = None, stepper: Stepper | None = None) -> None:
        self.reader, self._editor, self._stepper = reader, editor, stepper
        self.pull = (stepper or reader).pull  # A worker's pull is part of its step, and may have been prefetched.

    @property
    def editor(self) -> Editor:
        if not self._editor:
            raise _read_only()
        return self._editor

    @property
    def stepper(self) -> Stepper:
        if not self._stepper:
            raise TypeError("only a worker can push; from the driver, use assign") if self._editor else _read_only()
        return self._stepper

    def configure(self, name: str, change: Callable[[Spec], Change]) -> None:
        """A worker's new settings travel with its step, and the driver's are sent at once."""
        (self._stepper or self.editor).configure(name, change)

    def prefetch(self, plans: Sequence[ReadPlan], stale: bool) -> None:
        """Only a worker takes hints. Others ignore them, so a loop that gives hints also runs on a saved model."""
        if self._stepper:
            self._stepper.prefetch(plans, (), stale)

    @property
    def steps(self) -> bool:
        return self._stepper is not None

    def publish(self, definition: Definition) -> None:
        if self._editor:
            self._editor.publish(definition)


def _read_only() -> TypeError:
    return TypeError("this model is read-only; to change it, load it into a cluster, or connect as a worker")
