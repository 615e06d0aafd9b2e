"""`load`: a saved model, read in this process."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from paramhub._checkpoint import manifest, parts
from paramhub._client.pushes import Pushes
from paramhub._client.servers import Answer, OnReply
from paramhub._client.session import Session, Staging
from paramhub._client.table import Table
from paramhub._client.tensor import Tensor
from paramhub._server.holdings import Holdings
from paramhub._spec import Change, Spec, TableSpec
from paramhub._stats import Recorder
from paramhub._wire.link import Ask
from paramhub._wire.memory import Buffer


def load(path: "str | os.PathLike[str]") -> Mapping[str, Any]:
    """Opens a saved model read-only, as a mapping from name to `Table` or `Tensor`. It needs no cluster and no rule.

    Of a folder of checkpoints it opens the newest. A missing, truncated or altered file is a `CheckpointError`.
    """
    folder, model = manifest.read(Path(path).expanduser())
    holdings = Holdings(0, 1, Recorder("driver"))
    holdings.install([parts.read(folder, saved, model.shards, 0, 1, 0) for saved in model.parameters], 0)
    session = _SavedSession(holdings)
    return _SavedModel({saved.spec.name: handle(session, saved.spec) for saved in model.parameters})


def handle(session: Session, spec: Spec) -> Table | Tensor:
    return Table(session, spec) if isinstance(spec, TableSpec) else Tensor(session, spec)


class _SavedModel(Mapping[str, Table | Tensor]):
    def __init__(self, parameters: dict[str, Table | Tensor]) -> None:
        self._parameters = parameters

    def __getitem__(self, name: str) -> Table | Tensor:
        if name not in self._parameters:
            raise KeyError(f"the saved model has no parameter {name!r}; it has {list(self._parameters)!r:.400}")
        return self._parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __repr__(self) -> str:
        return f"<saved model with {list(self._parameters.values())}>"


class _SavedSession(Session):
    """Asks the code that a server would, with no socket between."""

    def __init__(self, holdings: Holdings) -> None:
        super().__init__(shards=1, share=False)
        self._holdings = holdings

    def ask(self, asks: list[Ask], on_reply: OnReply | None = None, state: bool = False) -> list[Answer]:
        answers = []
        for number, ask in enumerate(asks):
            reply, extras = self._holdings.answer(0, ask.query, _bytes(ask.inputs), _bytes(ask.outputs))  # type: ignore[arg-type]
            answers.append((reply, [extra.reshape(-1).view(np.uint8) for extra in extras]))
            if on_reply:
                on_reply(number, reply)
        return answers

    def push(self, operation: Callable[[Pushes], None]) -> None:
        _refuse()

    def perform(self, staging: Staging) -> list[Answer]:
        _refuse()

    def configure(self, name: str, change: Callable[[Spec], Change]) -> None:
        _refuse()


def _bytes(buffers: Sequence[Buffer]) -> list[np.ndarray]:
    return [buffer.array.view(np.uint8) for buffer in buffers]


def _refuse() -> NoReturn:
    raise TypeError("a model opened with ph.load is read-only; to change it, load it into a Cluster")
