"""Text files, gzipped or not, in blocks of whole lines no longer than the limit."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

LINE_LIMIT = 2_000_000


def starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def is_gzipped(path: Path) -> bool:
    return starts_with(path, b"\x1f\x8b")


def open_text(path: Path) -> TextIO:
    # Bytes that are not UTF-8 are left for each format's reader to refuse: it knows the line.
    opener = gzip.open if is_gzipped(path) else open
    return opener(path, "rt", encoding="utf-8-sig", errors="replace")


def line_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number of a block's first line, and the block, in which every line ends with a newline."""
    line = 1
    try:
        with open_text(path) as file:
            while block := file.read(LINE_LIMIT):
                block = (block + file.readline(LINE_LIMIT)).removesuffix("\n") + "\n"
                lines = block.count("\n")
                # Lines that ended within the first read are short enough, so only the last needs a look.
                if len(block) - block.rfind("\n", 0, -1) - 2 >= LINE_LIMIT:
                    raise ValueError(f"{path}, line {line + lines - 1}: over the limit of {LINE_LIMIT:,} bytes a line")
                yield line, block
                line += lines
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
