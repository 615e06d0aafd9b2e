"""What a piece of text means as a number, a label or an id."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from paramhub._core.ids import digest
from paramhub._core.jit import inline, kernel

Bytes = NDArray[np.uint8]

SPACE, NEWLINE, PLUS, COMMA, MINUS, POINT, ZERO, NINE, COLON, HASH, _E = b" \n+,-.09:#e"
LIST_SEPARATOR = "\x1f"
NO_ID = 0  # stands for an empty cell
_LOWER_CASE = 0x20  # the bit that ASCII letters set
_LARGEST = float(np.finfo(np.float32).max)
_POWERS_OF_TEN = 10.0 ** np.arange(300)
_MIDNIGHT = np.frombuffer(b" 00:00:00", np.uint8)
_SWAPPED_MARKS = bytes.maketrans(b".,", b",.")
_TRUE_FALSE = np.frombuffer(b"truefalse", np.uint8)


def _packed(word: str) -> int:
    return int.from_bytes(bytes(byte | _LOWER_CASE for byte in word.encode()))


_TRUE, _FALSE, _YES, _NO, _NONE = map(_packed, ("true", "false", "yes", "no", "none"))
_MISSING = np.array([_packed(word) for word in ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "\\N")])


class Cells(NamedTuple):
    """A column of UTF-8 text, laid out as Arrow lays it out.

    `decimal` is the decimal mark, if the user has named it. With `are_lists`, `LIST_SEPARATOR` divides a cell's items.
    """

    data: Bytes
    offsets: NDArray[np.int32]
    decimal: str | None = None
    are_lists: bool = False

    @classmethod
    def of(cls, texts: list[str]) -> "Cells":
        encoded = [text.encode(errors="replace") for text in texts]  # JSON can spell half of a surrogate pair
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        return cls(_read_only(b"".join(encoded), np.uint8), _read_only(offsets, np.int32))

    @classmethod
    def from_arrow(cls, column: Any, decimal: str | None = None) -> "Cells":
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        _, offsets, data = array.buffers()
        offsets = _read_only(offsets, np.int32)[array.offset : array.offset + len(array) + 1]
        return cls(_read_only(data or b"", np.uint8), offsets, decimal)

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    def text(self, row: int) -> str:
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes().decode().strip()

    def to_arrow(self) -> pa.Array:
        return pa.Array.from_buffers(pa.binary(), self.rows, [None, *map(pa.py_buffer, (self.offsets, self.data))])

    def filter(self, kept: NDArray[np.bool]) -> "Cells":
        # `pa.array` would do, but it imports pandas where that is installed, which takes longer than a small file.
        mask = pa.Array.from_buffers(pa.bool_(), len(kept), [None, pa.py_buffer(np.packbits(kept, bitorder="little"))])
        cells = Cells.from_arrow(pa.chunked_array([self.to_arrow().filter(mask)]))
        return self._replace(data=cells.data, offsets=cells.offsets)

    def blank(self) -> NDArray[np.bool]:
        return _blank(self.data, self.offsets)

    def with_decimal_points(self) -> "Cells":
        """With decimal commas, the same cells with their points and commas exchanged."""
        if self.decimal != ",":
            return self
        return self._replace(data=_read_only(self.data.tobytes().translate(_SWAPPED_MARKS), np.uint8), decimal=".")

    def numbers(self) -> NDArray[np.float64]:
        """NaN for a missing value, and infinity for what is no number."""
        return self.with_decimal_points()._parse(with_numbers=True)[1]

    def labels(self) -> NDArray[np.float64]:
        """As `numbers`, with true and yes as 1, and false and no as 0.

        "1,250" could be read in two ways. That only changes the unit of a feature, but a label must say which it is.
        """
        return self.with_decimal_points()._parse(with_numbers=True, as_labels=True)[1]

    def ids(self, seed: np.uint64) -> NDArray[np.int64]:
        """Each cell's id, or `NO_ID` if it is empty."""
        return self._parse(seed)[0]

    def ids_and_numbers(self, seed: np.uint64) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Both in one pass, which takes little longer than either."""
        return self.with_decimal_points()._parse(seed, with_numbers=True)

    def _parse(
        self, seed: np.uint64 | None = None, with_numbers: bool = False, as_labels: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        ids, numbers = np.empty(self.rows * (seed is not None), np.int64), np.empty(self.rows * with_numbers)
        grouped = not as_labels or self.decimal is not None
        _parse(self.data, self.offsets, seed or np.uint64(0), as_labels, grouped, ids, numbers)
        return ids, numbers

    def items(self, separator: str) -> tuple["Cells", NDArray[np.int64]]:
        """The items of all cells, and how many each cell has."""
        import pyarrow.compute

        lists = pyarrow.compute.split_pattern(self.to_arrow(), LIST_SEPARATOR if self.are_lists else separator)
        counts = np.diff(_read_only(lists.buffers()[1], np.int32)[: self.rows + 1]).astype(np.int64)
        return Cells.from_arrow(pa.chunked_array([lists.values])), counts

    def components(self) -> tuple["Cells", NDArray[np.int64]]:
        """As `items`, for vectors. In text, these are written `[0.5, 1.5]`, `[0.5 1.5]` or `0.5|1.5`."""
        import pyarrow.compute

        if self.are_lists:
            return self.items(LIST_SEPARATOR)
        bare = pyarrow.compute.ascii_trim(self.to_arrow().view(pa.string()), "[] \n")
        marked = pyarrow.compute.replace_substring_regex(bare, r"\s*[,|]\s*|\s+", LIST_SEPARATOR)
        return Cells.from_arrow(pa.chunked_array([marked])).items(LIST_SEPARATOR)

    def vectors(self, length: int) -> NDArray[np.float64]:
        """`length` numbers for each cell: NaN if the cell is missing, and infinity if it has another length."""
        items, counts = self.components()
        numbers, fits = items.numbers(), counts == length
        is_missing = (counts == 1) & np.isnan(numbers[counts.cumsum() - 1])
        vectors = np.repeat(np.where(is_missing, np.nan, np.inf)[:, None], length, axis=1)
        vectors[fits] = numbers[np.repeat(fits, counts)].reshape(-1, length)
        return vectors


def _read_only(buffer: Any, dtype: Any) -> NDArray[Any]:
    """Numba would compile each kernel again for an array that can be written."""
    return np.frombuffer(memoryview(buffer).toreadonly(), dtype)


@inline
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


@inline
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
def _blank(data: Bytes, offsets: NDArray[np.int32]) -> NDArray[np.bool]:
    blank = np.empty(len(offsets) - 1, np.bool_)
    for row in range(len(blank)):
        start, end = _trimmed(data, int(offsets[row]), int(offsets[row + 1]))
        blank[row] = start == end
    return blank


@inline
def _digits(data: Bytes, start: int, end: int) -> int:
    """The number in a cell of 1 to 15 digits and nothing else, which is the commonest kind. Otherwise -1."""
    if not 0 < end - start <= 15:
        return -1
    number, highest = np.uint64(0), np.uint64(0)
    for at in range(np.uint64(start), np.uint64(end)):
        digit = np.uint64(data[at]) - np.uint64(ZERO)
        number, highest = np.uint64(10) * number + digit, max(highest, digit)
    return int(np.int64(number)) if highest <= 9 else -1


@kernel
def _parse(
    data: Bytes,
    offsets: NDArray[np.int32],
    seed: np.uint64,
    as_labels: bool,
    grouped: bool,
    ids: NDArray[np.int64],
    numbers: NDArray[np.float64],
) -> None:
    """Fills `ids` and `numbers`, unless they are empty."""
    plain = np.empty(64, np.uint8)
    for row in range(len(offsets) - 1):
        start, end = int(offsets[row]), int(offsets[row + 1])
        whole = _digits(data, start, end)
        if whole >= 0:
            if len(ids):
                ids[row] = digest(seed, data, start, end)
            if len(numbers):
                numbers[row] = whole
            continue
        start, end = _trimmed(data, start, end)
        if len(ids):
            ids[row] = _id(data, start, end, seed, plain) if start < end else np.uint64(NO_ID)
        if len(numbers):
            numbers[row] = parse_label(data, start, end) if as_labels else parse_number(data, start, end)
            if numbers[row] == np.inf:
                numbers[row] = _unusual_number(data, start, end, as_labels, grouped, plain)


@inline
def _unusual_number(data: Bytes, start: int, end: int, as_label: bool, grouped: bool, plain: Bytes) -> float:
    """NaN for a missing value, the value of a number such as "1,234.5", or infinity."""
    word = _word(data, start, end)
    for missing in _MISSING:
        if word == missing and not (as_label and word == _NONE):  # "none" and "some" are two classes
            return np.nan
    point = start
    while point < end and data[point] != POINT:
        point += 1
    length = _ungroup(data, start, point, plain) if (grouped or point < end) and end - start <= len(plain) else 0
    if not length:
        return np.inf
    for at in range(point, end):
        plain[length + at - point] = data[at]
    return parse_number(plain, 0, length + end - point)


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


@inline
def _id(data: Bytes, start: int, end: int, seed: np.uint64, plain: Bytes) -> np.uint64:
    # The last byte rules out the special forms for most cells, which halves the time.
    last = data[end - 1]
    word = _word(data, start, end) if last | _LOWER_CASE == _E else 0
    if word in (_TRUE, _FALSE):  # pandas writes True, spreadsheets TRUE and Parquet true
        return digest(seed, _TRUE_FALSE, 0 if word == _TRUE else 4, 4 if word == _TRUE else 9)
    end = _without_padding(data, start, end) if last in (ZERO, POINT) else end
    length = _ungroup(data, start, end, plain) if 4 < end - start <= 32 and data[end - 4] == COMMA else 0
    return digest(seed, plain, 0, length) if length else digest(seed, data, start, end)
