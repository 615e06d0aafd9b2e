"""Read-only models: what `ph.load`, `ph.attach` and a follower give."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from paramhub._client.reader import ServerReader
from paramhub._client.router import Router
from paramhub._client.session import Session
from paramhub._client.table import Table
from paramhub._client.tensor import Tensor
from paramhub._core import limits
from paramhub._core.spec import Spec, TableSpec
from paramhub._transport.endpoint import Endpoint
from paramhub._transport.membership import Membership


def handle(session: Session, spec: Spec) -> Table | Tensor:
    return Table(session, spec) if isinstance(spec, TableSpec) else Tensor(session, spec)


class ReadOnlyModel(Mapping[str, Any]):
    """What `ph.load` and `follower.read()` give: a read-only mapping from name to `Table` or `Tensor`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._handles: dict[str, Table | Tensor] = {}

    @property
    def round(self) -> int:
        """The number of rounds that have been applied to the model."""
        return self._session.reader.latest_round()

    def __getitem__(self, name: str) -> Any:
        if not (
            isinstance(name, str) and 0 < len(name) <= limits.NAME_LENGTH and (spec := self._session.reader.find(name))
        ):
            raise KeyError(f"the model has no parameter {name!r}; it has {self._session.reader.names()!r:.400}")
        found = self._handles.get(name)
        if found is None or (found._spec is not spec and found._spec != spec):
            found = self._handles[name] = handle(self._session, spec)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._session.reader.names())

    def __len__(self) -> int:
        return len(self._session.reader.names())

    def __repr__(self) -> str:
        return f"<model with {list(self.values())}>"


class AttachedModel(ReadOnlyModel):
    """What `ph.attach` returns: a `ReadOnlyModel` of a live cluster. Use it in a `with` block, or call `close`."""

    def __init__(self, router: Router) -> None:
        super().__init__(Session(ServerReader(router)))
        self._router = router

    def close(self) -> None:
        """Leaves the cluster."""
        self._router.member.close("this attached model is closed")
        self._router.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<model of the cluster at {self._router.member.endpoint.address}>"


def attach(
    address: str | None = None,
    token: str | None = None,
    *,
    tls_ca: "str | os.PathLike[str] | None" = None,
    timeout: float = limits.HANDSHAKE_SECONDS,
) -> AttachedModel:
    """Opens a live cluster read-only. It takes no rank and holds up no round. Use the result in a `with` block.

    Args:
        address: As for `connect`.
        token: As for `connect`.
        tls_ca: As for `connect`.
        timeout: As for `connect`.

    Returns:
        A mapping from name to `Table` or `Tensor`. Each read sees the latest round.
    """
    member = Membership(Endpoint.given(address, token, tls_ca, timeout), "reader")
    try:
        return AttachedModel(Router(member))
    except BaseException:
        member.close("the model could not be attached")
        raise
