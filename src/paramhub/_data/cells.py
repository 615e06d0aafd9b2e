"""What a piece of text means as a number, a label or an id."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paramhub._ids import digest
from paramhub._jit import inline, kernel

Bytes = NDArray[np.uint8]

SPACE, NEWLINE, PLUS, COMMA, MINUS, POINT, ZERO, NINE, COLON, HASH, _E = b" \n+,-.09:#e"
_LOWER_CASE = 0x20  # the bit that ASCII letters set
_LARGEST = float(np.finfo(np.float32).max)
_POWERS_OF_TEN = 10.0 ** np.arange(300)
_MIDNIGHT = np.frombuffer(b" 00:00:00", np.uint8)
_TRUE_FALSE = np.frombuffer(b"truefalse", np.uint8)


def _packed(word: str) -> int:
    return int.from_bytes(bytes(byte | _LOWER_CASE for byte in word.encode()))


_TRUE, _FALSE, _YES, _NO = map(_packed, ("true", "false", "yes", "no"))
_MISSING = np.array([_packed(word) for word in ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "\\N")])


class Cells(NamedTuple):
    """A column of UTF-8 text, laid out as Arrow lays it out."""

    data: Bytes
    offsets: NDArray[np.int32]

    @classmethod
    def of(cls, texts: list[str]) -> "Cells":
        encoded = [text.encode() for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        return cls.over(b"".join(encoded), offsets.tobytes(), len(texts))

    @classmethod
    def over(cls, data: bytes, offsets: bytes, rows: int) -> "Cells":
        # Always read-only, so that each kernel is compiled once.
        return cls(
            np.frombuffer(memoryview(data).toreadonly(), np.uint8),
            np.frombuffer(memoryview(offsets).toreadonly(), np.int32, rows + 1),
        )

    def text(self, row: int) -> str:
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes().decode().strip()

    def numbers(self) -> NDArray[np.float64]:
        """NaN for a missing value, and infinity for what is no number."""
        return _numbers(self.data, self.offsets, False)

    def labels(self) -> NDArray[np.float64]:
        """As `numbers`, with true and yes as 1, and false and no as 0."""
        return _numbers(self.data, self.offsets, True)

    def ids(self, seed: np.uint64) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Each cell's id, and its value: 1, or NaN for an empty cell."""
        return _ids(self.data, self.offsets, seed)


@kernel
def parse_number(data: Bytes, at: int, end: int) -> float:
    """The decimal number in `data[at:end]`, or infinity if that is none or too large for float32."""
    sign = -1.0 if at < end and data[at] == MINUS else 1.0
    if at < end and (data[at] == MINUS or data[at] == PLUS):
        at += 1
    mantissa, digits, exponent, past_point = 0.0, 0, 0, False
    while at < end and (ZERO <= data[at] <= NINE or (data[at] == POINT and not past_point)):
        if data[at] == POINT:
            past_point = True
        else:
            digits += 1
            if mantissa < 1e18:
                mantissa = 10 * mantissa + (data[at] - ZERO)
                exponent -= past_point
            else:
                exponent += not past_point
        at += 1
    if at + 1 < end and data[at] | _LOWER_CASE == _E:
        direction = -1 if data[at + 1] == MINUS else 1
        at += 2 if (data[at + 1] == MINUS or data[at + 1] == PLUS) and at + 2 < end else 1
        written = 0
        while at < end and ZERO <= data[at] <= NINE:
            written = min(10 * written + (data[at] - ZERO), 10**9)
            at += 1
        exponent += direction * written
    power = _POWERS_OF_TEN[min(abs(exponent), len(_POWERS_OF_TEN) - 1)]
    size = mantissa / power if exponent < 0 else mantissa * power
    return sign * size if digits and at == end and size <= _LARGEST else np.inf


@inline
def _word(data: Bytes, start: int, end: int) -> int:
    """Short text in lower case as one number, as `_packed` makes it."""
    word = -1 if end - start > 5 else 0
    for at in range(start, min(end, start + 5)):
        word = word << 8 | data[at] | _LOWER_CASE
    return word


@kernel
def parse_label(data: Bytes, start: int, end: int) -> float:
    word = _word(data, start, end)
    if word in (_TRUE, _YES):
        return 1.0
    return 0.0 if word in (_FALSE, _NO) else parse_number(data, start, end)


@inline
def _trimmed(data: Bytes, start: int, end: int) -> tuple[int, int]:
    while start < end and data[start] <= SPACE:
        start += 1
    while start < end and data[end - 1] <= SPACE:
        end -= 1
    return start, end


@kernel
def _numbers(data: Bytes, offsets: NDArray[np.int32], as_labels: bool) -> NDArray[np.float64]:
    numbers = np.empty(len(offsets) - 1, np.float64)
    for row in range(len(numbers)):
        start, end = _trimmed(data, int(offsets[row]), int(offsets[row + 1]))
        numbers[row] = parse_label(data, start, end) if as_labels else parse_number(data, start, end)
        if numbers[row] == np.inf:
            for missing in _MISSING:
                if _word(data, start, end) == missing:
                    numbers[row] = np.nan
    return numbers


@inline
def _without_padding(data: Bytes, start: int, end: int) -> int:
    """Where a cell ends without what typed columns add to it: "260.0" is 260, and a date at midnight that date."""
    at = start + (data[start] == MINUS)
    while at < end and (ZERO <= data[at] <= NINE or data[at] == COMMA):
        at += 1
    if start < at < end and data[at] == POINT:
        zeros = at + 1
        while zeros < end and data[zeros] == ZERO:
            zeros += 1
        return at if zeros == end else end
    if end - start <= len(_MIDNIGHT):
        return end
    for i in range(len(_MIDNIGHT)):
        if data[end - len(_MIDNIGHT) + i] != _MIDNIGHT[i]:
            return end
    return end - len(_MIDNIGHT)


@inline
def _ungroup(data: Bytes, start: int, end: int, plain: Bytes) -> int:
    """Writes a whole number such as "1,234,567" without its commas, and returns that length. For other text, 0."""
    first, length = start + (data[start] == MINUS), 0
    if end - start > len(plain) or (end - first) % 4 == 0 or data[first] == ZERO:
        return 0
    for at in range(start, end):
        if at >= first and not (data[at] == COMMA if (end - at) % 4 == 0 else ZERO <= data[at] <= NINE):
            return 0
        plain[length] = data[at]
        length += data[at] != COMMA
    return length


@kernel
def _ids(data: Bytes, offsets: NDArray[np.int32], seed: np.uint64) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    ids = np.zeros(len(offsets) - 1, np.int64)
    values, plain = np.ones(len(ids), np.float32), np.empty(32, np.uint8)
    for row in range(len(ids)):
        start, end = _trimmed(data, int(offsets[row]), int(offsets[row + 1]))
        if start == end:
            values[row] = np.nan
            continue
        # The last byte rules out the special forms for most cells, which halves the time.
        last = data[end - 1]
        word = _word(data, start, end) if last | _LOWER_CASE == _E else 0
        if word in (_TRUE, _FALSE):  # pandas writes True, spreadsheets TRUE and Parquet true
            ids[row] = digest(seed, _TRUE_FALSE, 0 if word == _TRUE else 4, 4 if word == _TRUE else 9)
        else:
            end = _without_padding(data, start, end) if last in (ZERO, POINT) else end
            length = _ungroup(data, start, end, plain) if end - start > 4 and data[end - 4] == COMMA else 0
            ids[row] = digest(seed, plain, 0, length) if length else digest(seed, data, start, end)
    return ids, values
