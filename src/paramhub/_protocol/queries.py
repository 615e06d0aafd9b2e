"""The requests that servers answer. A request names its arrays by address and size, and they are never parsed.

No request changes a parameter, and each may be sent again with the same answer.
"""

from typing import Annotated, Literal, TypeVar

import numpy as np
from msgspec import Meta, Struct

from paramhub._core import limits
from paramhub._core.errors import Failure
from paramhub._core.spec import Bits, Change, Count, Name, Spec
from paramhub._protocol.base import Message
from paramhub._store.arrays import Ids

INLINE = -1  # the address of an array that follows on the socket, not in shared memory
PIECE = 1 << 20  # bytes of a streamed output at a time, which stay in the cache on their way
WORTH_STREAMING = PIECE // 2  # bytes in all outputs of a read
# A client that shares no memory has two inboxes on each server. An address is a box's number and a place in that box.
# One box takes a step's separate arrays, and the other the one array of all its tensors that travel as they are.
PARTS_INBOX, TENSORS_INBOX, INBOXES = range(3)
INBOX_BITS = 40
Blob = tuple[Annotated[int, Meta(ge=INLINE, le=2**62)], Count]


class Attach(Message, frozen=True):
    """A connection's first message: the member, and the partition and epoch that its requests are for."""

    member: Count
    epoch: Count
    partition: Count
    from_worker: bool = False  # Only a worker may leave a reply unread for long, after a prefetch.


class Section(Struct, frozen=True, array_like=True):
    """Some tables, or some tensors, whose arrays lie one after another.

    `counts` has an int64 for each: a table's number of ids, or 0. `bits` is empty if all values are float32.
    """

    names: tuple[Name, ...]
    counts: bytes
    bits: tuple[Bits, ...] = ()
    zeros: tuple[bool, ...] = ()  # in a read: whether an id that is not stored gives zeros
    masked: bool = False  # in a step: it is one tensor's values as masked uint32s

    def count_array(self) -> Ids:
        """Returns a copy that can be written to, since Numba would compile its kernels again for a read-only one."""
        return np.frombuffer(bytearray(self.counts), np.int64)


class Read(Message, frozen=True):
    """In: each section's ids. Out: each section's rows, and then each tensor's values on this shard.

    A tensor comes with the version that the client has, and its bits. What is quantised comes as an extra array, and
    its output is skipped. The reply has `Values`. With `after`, the read waits until the client's stage of that number
    is settled.
    """

    sections: list[Section]
    tensors: list[tuple[Name, int, Bits]]
    after: Count = 0


UNCHANGED, FULL, ROUNDED, CHANGE = range(4)  # the forms in which a tensor is sent


class Values(Message, frozen=True):
    """The log position at which a `Read` was answered, and the version and the form of each of its tensors."""

    position: Count
    versions: list[int]
    forms: list[int]
    uses_disk: bool = False  # The server has lately read rows from its disk, so a `ReadAhead` would help.


class Upload(Message, frozen=True):
    """Sealed bytes for an inbox follow, and get no reply. A box is filled in order, and emptied by a step's `Stage`."""

    address: Count
    size: Count


class ReadAhead(Message, frozen=True):
    """In: each section's ids. The server answers at once, and then brings those rows into memory."""

    sections: list[Section]


class CountRows(Message, frozen=True):
    """The reply has a `RowCount`."""

    name: Name


class RowCount(Message, frozen=True):
    rows: Count


class Contains(Message, frozen=True):
    """In: ids. Extras: a boolean for each."""

    name: Name


class ReadChunk(Message, frozen=True):
    """Reads some of a table's rows. Extras: ids and rows. The reply has a `Page`."""

    name: Name
    start: Count


Part = Literal["values", "state", "waiting"]  # of a parameter; the last is a table's counts for `min_count`
PAST_THE_END = 2**62


class ReadPart(Message, frozen=True):
    """Reads some of one part of a parameter. Extras: values, ids and ages. The reply has a `Page`."""

    name: Name
    part: Part
    start: Count


class Page(Message, frozen=True):
    following: Count  # the `start` of the next query, or 0 at the end
    rounds: Count  # how many rounds have pushed to the parameter


class Compute(Message, frozen=True):
    """In: the encoded arguments. Extras: the encoded results. Staged, it is a writing function.

    `operands` are the other parameters among the arguments, each with its position or keyword.
    """

    name: Name
    code: str
    slot: int | None
    operands: list[tuple[Count | str, Name]] = []


class TopK(Message, frozen=True):
    """In: the queries, the ids that they leave out, and each query's start among those. Extras: ids and scores."""

    name: Name
    k: Annotated[int, Meta(ge=1, le=limits.IDS_PER_CALL)]


class Windows(Message, frozen=True):
    """In: some of `count` equal windows of the ids' hashes. Extras: the stored ids in those."""

    name: Name
    count: Annotated[int, Meta(ge=1, le=2**32)]


class Prepare(Message, frozen=True):
    """Compiles another definition of a parameter's rule, or fails."""

    name: Name
    change: Change


class RequireRoom(Message, frozen=True):
    """Fails unless the server has the memory for a second copy of a table."""

    name: Name


class Step(Message, frozen=True):
    """In: ids and gradients for each section. Tensors have no ids, and a quantised one has a section of its own."""

    sections: list[Section]


class Create(Message, frozen=True):
    """In: ids and initial values. With `keep` there are none, and it takes those of the parameter that it replaces."""

    spec: Spec
    keep: bool = False


class Assign(Message, frozen=True):
    """In: ids and values for each name."""

    names: list[Name]


class Restore(Message, frozen=True):
    """Replaces whole parts of parameters; a state comes with its number of rounds. In: ids, values and ages of each."""

    parts: list[tuple[Name, Part, Count]]


class Delete(Message, frozen=True):
    """In: ids."""

    name: Name


Action = Step | Create | Assign | Restore | Delete | Compute


class Stage(Message, frozen=True):
    """The server checks the action and holds it, until the log says what becomes of it."""

    number: Count
    action: Action


class Collect(Message, frozen=True):
    """Extras: the encoded results of the client's writing function of this number, if any. It may be of any epoch."""

    number: Count = 0


class Exchange(Message, frozen=True):
    """From a server of another group. In: ids and changes for each name. The reply has `MasterChanges`."""

    group: Count
    names: list[Name]


class MasterChanges(Message, frozen=True):
    """What has changed in the master since a group's last `Exchange`. Extras: ids and values for each name."""

    names: list[Name]


class ReadCopy(Message, frozen=True):
    """From a server that copies a new replica of `shard`. The reply has a `CopyPiece`, and its extras are the arrays.

    The first pass over a partition gives all of it, and each later one what changed since the last.
    """

    started_at: Count  # the position of the `StartCopy`
    shard: Count
    shards: Count


class CopiedParameter(Struct, frozen=True, array_like=True):
    spec: Spec
    rounds: Count
    only_changes: bool
    partial_write: str  # see `Shard.partial_write`
    rows: Count
    last_stamp: Count


class CopyPiece(Message, frozen=True):
    """A pass starts with the parameters, goes on with one part of one of them in each reply, and ends with neither."""

    position: Count
    parameters: list[CopiedParameter] | None = None
    number: Count = 0  # of the parameter that `arrays` belong to
    arrays: list[tuple[str, Literal["int64", "float32", "float16", "uint16"], list[Count]]] = []


Query = (
    Read
    | ReadAhead
    | CountRows
    | Contains
    | ReadChunk
    | ReadPart
    | Compute
    | TopK
    | Windows
    | Prepare
    | RequireRoom
    | Stage
    | Collect
    | Exchange
    | ReadCopy
)


Body = Values | RowCount | Page | MasterChanges | CopyPiece
_Body = TypeVar("_Body", bound=Body)


class Request(Struct, frozen=True, array_like=True):
    need: Count  # the position of the log that must be applied first
    seen: Count  # the position of the last deferred error that the client has raised
    query: Query | Upload
    inputs: list[Blob]
    outputs: list[Blob]
    key: bytes = b""  # of the uploads that a step's inputs name


class Reply(Struct, array_like=True, omit_defaults=True):
    """Inline outputs follow, but for the skipped ones, and then arrays of the sizes in `extras`.

    A `streamed` output is filled while it is sent. If it is in shared memory, a byte follows for each finished piece.
    The client sends `receipts` bytes: one for each `PIECE` of streamed outputs that it has read from the socket, but
    the last only when it has read them all.
    """

    body: Body | None = None
    skipped: list[Count] = []
    streamed: list[Count] = []
    extras: list[Count] = []
    failure: Failure | None = None  # then nothing follows
    deferred: tuple[Count, Failure] | None = None  # a rule raised in the client's round at this position
    outdated: bool = False  # the client's epoch has ended; then nothing follows
    receipts: Count = 0

    def body_as(self, kind: type[_Body]) -> _Body:
        """Returns the body, or raises the failure that came in its place."""
        if isinstance(self.body, kind):
            return self.body
        raise self.failure.exception() if self.failure else ConnectionError("the shard map has changed")
