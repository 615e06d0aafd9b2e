"""Files on a local disk or behind a URL. A path is a string, and every failure is an `OSError`."""

import contextlib
import errno
import functools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from paramhub._core.errors import CheckpointError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_OTHER_SYSTEM = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[/\\]|(s3[an]?|gs|gcs|abfss?|hdfs|dbfs|file):", re.IGNORECASE)
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def absolute(path: "str | os.PathLike[str]", resolve: bool = True) -> str:
    """A user's path, in a form that means the same in processes with other working directories.

    With `resolve`, its symbolic links are followed now.
    """
    if not (text := os.fspath(path)):
        raise ValueError("the path is empty")
    if text.lower().startswith("file:/"):
        if (url := urlsplit(text)).netloc not in ("", "localhost"):
            raise ValueError(f"{text} names the host {url.netloc!r}; a local path has three slashes, as in file:///tmp")
        text = unquote(url.path)
    if is_url(text):
        location, mark, options = text.partition("?")
        return location.rstrip("/") + mark + options
    if _OTHER_SYSTEM.match(text):
        scheme, _, rest = text.partition(":")
        cure = "give a URL as a string with both slashes, as pathlib.Path turns s3://bucket into s3:/bucket"
        if scheme.lower() == "dbfs":
            cure = f"give the path under which it is mounted, such as /dbfs/{rest.lstrip('/')} or one in /Volumes"
        raise ValueError(f"a path that starts with {scheme}: is neither local nor a URL that paramhub can open; {cure}")
    return str(Path(text).expanduser().resolve() if resolve else Path(text).expanduser().absolute())


def join(path: str, *names: str) -> str:
    location, mark, options = path.partition("?") if is_url(path) else (path, "", "")
    return "/".join([location.rstrip("/"), *names]) + mark + options


def shown(path: str) -> str:
    """The path for a message. A URL loses its password and its options, which may hold secrets."""
    return re.sub(r"(?<=://)[^/@]*:[^@]*@", "", path.partition("?")[0], count=1) if is_url(path) else path


@contextlib.contextmanager
def naming(path: str, verb: str) -> Iterator[None]:
    """Turns what goes wrong with a file into a `CheckpointError` that names it."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {verb} {error.filename or shown(path)}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{shown(path)} is damaged: {error}") from None


class _Disk:
    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of each entry of a folder, by name. A folder that does not exist is empty."""
        return {name: Path(folder, name).stat().st_size for name in self.names(folder)}

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)  # noqa: PTH208 - there may be 100,000 deltas, and paths are slow to make
        except FileNotFoundError:
            return []

    def exists(self, path: str) -> bool:
        return Path(path).exists()

    def open(self, file: str) -> Any:
        return Path(file).open("rb")

    def write(self, file: str, pieces: Iterable[bytes | memoryview], durable: bool = True) -> None:
        with Path(file).open("wb") as stream:
            stream.writelines(pieces)
            stream.flush()
            if durable:
                os.fsync(stream.fileno())

    def publish(self, file: str, data: bytes, draft: str, durable: bool = True) -> None:
        """Replaces a file in one step, so that a reader sees the old one or the new. `draft` is a free path nearby."""
        self.write(draft, [data], durable)
        Path(draft).replace(file)

    def make_folder(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)

    def sync(self, folder: str) -> None:
        """Makes a folder's entries durable, where the file system and the permissions allow it."""
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise

    def remove(self, file: str) -> None:
        Path(file).unlink(missing_ok=True)

    def remove_tree(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def move_tree(self, folder: str, target: str, mark: str) -> None:
        """`mark` is the file that makes the folder count. Neither folder is ever seen with it, but without the rest."""
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        Path(folder).rename(target)
        self.sync(str(Path(folder).parent))

    def remove_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            Path(folder).rmdir()


class _Remote(_Disk):
    """The same through `pyarrow.fs`. A folder comes into being with its first file, and a closed file is durable."""

    def sizes(self, folder: str) -> dict[str, int]:
        from pyarrow.fs import FileSelector

        system, inner = locate(folder)
        entries = system.get_file_info(FileSelector(inner, allow_not_found=True))
        return {entry.base_name: entry.size or 0 for entry in entries}

    def names(self, folder: str) -> list[str]:
        return list(self.sizes(folder))

    def exists(self, path: str) -> bool:
        from pyarrow.fs import FileType

        system, inner = locate(path)
        return bool(system.get_file_info(inner).type != FileType.NotFound)

    def open(self, file: str) -> Any:
        system, inner = locate(file)
        return system.open_input_file(inner)

    def write(self, file: str, pieces: Iterable[bytes | memoryview], durable: bool = True) -> None:
        system, inner = locate(file)
        with system.open_output_stream(inner, compression=None) as stream:
            for piece in pieces:
                stream.write(piece)

    def publish(self, file: str, data: bytes, draft: str, durable: bool = True) -> None:
        system, inner = locate(file)
        if system.type_name in ("s3", "gcs"):  # These show an object only once it is whole, and have no rename.
            self.write(file, [data])
            return
        self.write(draft, [data])
        try:
            system.move(locate(draft)[1], inner)
        except NotImplementedError:  # Azure's plain Blob Storage has no rename, and empties a blob to write to it.
            system.copy_file(locate(draft)[1], inner)
            self.remove(draft)

    def make_folder(self, folder: str) -> None:
        pass

    def sync(self, folder: str) -> None:
        pass

    def remove(self, file: str) -> None:
        system, inner = locate(file)
        with contextlib.suppress(FileNotFoundError):
            system.delete_file(inner)

    def remove_tree(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            system, inner = locate(folder)
            system.delete_dir(inner)

    def move_tree(self, folder: str, target: str, mark: str) -> None:
        from pyarrow.fs import FileSelector

        (system, source), destination = locate(folder), locate(target)[1]
        files = (entry for entry in system.get_file_info(FileSelector(source, recursive=True)) if entry.is_file)
        for entry in sorted(files, key=lambda entry: entry.path == f"{source}/{mark}"):
            system.copy_file(entry.path, destination + entry.path.removeprefix(source))
        self.remove(join(folder, mark))
        self.remove_tree(folder)

    def remove_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            if urlsplit(folder).path.strip("/") and not self.names(folder):  # A bucket itself is never removed.
                self.remove_tree(folder)


_DISK, _REMOTE = _Disk(), _Remote()


def at(path: str) -> _Disk:
    """The operations for this path."""
    return _REMOTE if is_url(path) else _DISK


def read_small(file: str, most: int) -> bytes | None:
    """The contents of a file, or None if there is none."""
    try:
        with at(file).open(file) as stream:
            if stream.seek(0, os.SEEK_END) > most:
                raise ValueError(f"it is past the limit of {most:,} bytes")
            stream.seek(0)
            return bytes(stream.read())
    except (FileNotFoundError, NotADirectoryError):
        return None


def locate(url: str) -> tuple[Any, str]:
    """The file system of a URL, and the path within it."""
    location, mark, options = url.partition("?")
    scheme, _, rest = location.partition("://")
    host, *pieces = rest.split("/")
    pieces = [*map(unquote, pieces)]
    # Opening a file system may cost a request, so it is kept. It holds sockets, and the settings of the environment.
    settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    top = "/".join([host, *map(quote, pieces[:1])])  # On Azure, the first piece may be the container.
    system, base = _file_system(f"{scheme}://{top}{mark}{options}", os.getpid(), settings)
    return system, "/".join([base, *pieces[1:]])


@functools.lru_cache(64)
def _file_system(url: str, pid: int, settings: object) -> tuple[Any, str]:
    import pyarrow
    from pyarrow.fs import FileSystem

    try:
        system, base = FileSystem.from_uri(url)
    except (pyarrow.ArrowException, ValueError, ImportError) as error:
        raise OSError(str(error).replace(url, shown(url))) from None
    return system, base
