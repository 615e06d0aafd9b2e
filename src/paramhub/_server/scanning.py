"""Lets a kernel read a `Request` and write a `Reply`, with no Python object for their parts.

A scan splits a request into its *form* and its numbers. The form is the query's MessagePack without its integers and
binary strings, so it holds the kind, the names and the flags. A job sends the same few forms in every step.
"""

import numpy as np

from paramhub._core.jit import inline
from paramhub._protocol.queries import INLINE, UNCHANGED, WORTH_STREAMING
from paramhub._store.descriptor import Record, record_type
from paramhub._store.intrinsics import array_at
from paramhub._transport.memory import REGION_BITS

MOST_BYTES = WORTH_STREAMING  # in the arrays of a request that are copied: its outputs, and what comes by the socket
MOST_SHARED = 1 << 30  # bytes of its inputs in shared memory, which stay where they are
MOST_HEADER = 1 << 14  # bytes of its message. A token takes three bytes in a form, and gives at most one number.

BLOB = record_type("at", "size", "inline")  # An output that goes by the socket has no address.
SCAN_FIELDS = (
    # Where the request lies, the client's memory as in `ClientMemory.mapped`, and room for the results:
    *("request_at", "mapped_at", "mapped", "form_at", "numbers_at", "blobs_at"),
    *("need", "size"),  # the position that the request needs, and its bytes on the socket
    *("form", "hash"),  # the bytes of the form, and their hash
    *("inputs", "blobs"),  # The outputs' blobs follow those of the inputs.
)
_INTEGER, _BINARY, _TEXT, _ARRAY, _FLAG, _OTHER = range(6)  # the kinds of MessagePack's tokens
_VALUES = int.from_bytes(b"\x94\xa6Values", "big", signed=True)  # an array of four, and the tag that starts it


@inline
def scan_request(scan: Record, have: int) -> int:
    """Returns the request's bytes on the socket, as far as the first `have` tell, or 0 if it is unusual.

    That is one which is large or malformed, has uploads, or names memory that is not mapped yet.
    """
    size = 4 + (int(array_at(scan.request_at, 1, np.uint32)[0]) if have >= 4 else 0)
    if size > min(have, MOST_HEADER):
        return size if size <= MOST_HEADER else 0
    end = scan.request_at + size
    kind, fields, at = _token(scan.request_at + 4, end)
    need_kind, scan.need, at = _token(at, end)
    seen_kind, _, at = _token(at, end)
    if kind != _ARRAY or fields != 6 or need_kind != _INTEGER or seen_kind != _INTEGER:
        return 0
    scan.blobs = 0
    at = _scan_blobs(scan, _scan_query(scan, at, end), end)
    scan.inputs = scan.blobs
    kind, key, at = _token(_scan_blobs(scan, at, end), end)
    blobs, total, shared = array_at(scan.blobs_at, 0, BLOB), 0, 0
    for k in range(scan.blobs):
        if blobs[k].inline and k < scan.inputs:
            blobs[k].at, size = scan.request_at + size, size + blobs[k].size
        elif k < scan.inputs:
            shared += blobs[k].size
        total += blobs[k].size
    is_small = total - shared <= MOST_BYTES and shared <= MOST_SHARED
    return size if kind == _BINARY and not key and at == end and is_small else 0


@inline
def _scan_query(scan: Record, at: int, end: int) -> int:
    """Like `_scan_blobs`, it returns the address after what it has read, or `end` if that is malformed."""
    form, numbers = array_at(scan.form_at, 0, np.uint8), array_at(scan.numbers_at, 0, np.int64)
    pending, length, count = 1, 0, 0
    while pending:
        kind, value, at = _token(at, end)
        size = value * ((kind == _TEXT) | (kind == _BINARY))
        if kind == _OTHER or at + size > end:
            return end
        pending += value - 1 if kind == _ARRAY else -1
        if kind == _INTEGER:
            numbers[count], count, value = value, count + 1, 0
        form[length], form[length + 1], form[length + 2] = kind, value & 255, value >> 8
        length += 3
        for i in range(size * (kind == _TEXT)):
            form[length], length = array_at(at, 0, np.uint8)[i], length + 1
        for i in range(size // 8 * (kind == _BINARY)):
            numbers[count], count = array_at(at, 0, np.int64)[i], count + 1
        at += size
    scan.form, scan.hash = length, 0
    for i in range(length):
        scan.hash = 31 * scan.hash + form[i]
    return at


@inline
def _scan_blobs(scan: Record, at: int, end: int) -> int:
    kind, count, at = _token(at, end)
    if kind != _ARRAY:
        return end
    for _ in range(count):
        kind, fields, at = _token(at, end)
        address_kind, address, at = _token(at, end)
        size_kind, size, at = _token(at, end)
        is_pair = kind == _ARRAY and fields == 2 and address_kind == _INTEGER and size_kind == _INTEGER
        if not is_pair or size % 4 or not 0 <= size <= MOST_SHARED:
            return end
        blob, scan.blobs = array_at(scan.blobs_at, 0, BLOB)[scan.blobs], scan.blobs + 1
        blob.at, blob.size, blob.inline = _find(scan, address, size), size, address == INLINE
        if not (blob.inline or blob.at):
            return end
    return at


@inline
def _find(scan: Record, address: int, size: int) -> int:
    """Where these bytes of the client's memory lie in this process, or 0."""
    mapped, start = array_at(scan.mapped_at, 0, np.int64), address & (1 << REGION_BITS) - 1
    for at in range(0, scan.mapped, 3):
        if mapped[at] == address >> REGION_BITS and start + size <= mapped[at + 2] and start % 4 == 0:
            return mapped[at + 1] + start  # type: ignore[no-any-return]
    return 0


@inline
def _token(at: int, end: int) -> tuple[int, int, int]:
    """Returns the kind of the token at this address, its value or length, and the address after its head."""
    data = array_at(at, 0, np.uint8)
    tag: int = data[0] if at < end else 0xC1  # No token has this tag.
    kind, size = _OTHER, 0
    if tag < 0x80 or tag >= 0xE0:
        return _INTEGER, tag - 256 * (tag >> 7), at + 1
    if 0x90 <= tag < 0xA0:
        return _ARRAY, tag & 15, at + 1
    if 0xA0 <= tag < 0xC0:
        return _TEXT, tag & 31, at + 1
    if 0xC2 <= tag <= 0xC3:
        return _FLAG, tag & 1, at + 1
    if 0xC4 <= tag <= 0xC5:
        kind, size = _BINARY, tag - 0xC3
    elif 0xCC <= tag <= 0xCF:
        kind, size = _INTEGER, 1 << (tag - 0xCC)
    elif 0xD9 <= tag <= 0xDA:
        kind, size = _TEXT, tag - 0xD8
    elif tag == 0xDC:
        kind, size = _ARRAY, 2
    value = 0
    for i in range(min(size, end - at - 1)):
        value = value << 8 | data[1 + i]
    return kind if value >= 0 and at + size < end else _OTHER, value, at + 1 + size


@inline
def write_values(end: int, position: int, found_at: int, tensors: int, sections: int) -> int:
    """Writes the frame of a `Reply` with `Values` backwards from `end`, and returns its start.

    `found_at` has each tensor's version and form. The outputs of the unchanged ones are skipped.
    """
    found, at, skipped = array_at(found_at, 0, np.int64), end, 0
    for k in range(tensors - 1, -1, -1):
        if found[2 * k + 1] == UNCHANGED:
            at, skipped = _prepend(at, 0xCD, sections + k, 2), skipped + 1
    at = _prepend(at, 0xDC, skipped, 2)
    for field in range(1, -1, -1):
        for k in range(tensors - 1, -1, -1):
            at = _prepend(at, 0xCF, found[2 * k + field], 8)
        at = _prepend(at, 0xDC, tensors, 2)
    at = _prepend(_prepend(at, 0xCF, position, 8), 0x92, _VALUES, 8)
    array_at(at - 4, 1, np.uint32)[0] = end - at
    return at - 4


@inline
def _prepend(end: int, tag: int, value: int, size: int) -> int:
    data = array_at(end - size - 1, 0, np.uint8)
    data[0] = tag
    for i in range(size):
        data[size - i] = value >> 8 * i & 255
    return end - size - 1
