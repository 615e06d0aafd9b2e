"""Numba's decorators, typed, with the options that every kernel shares."""

import contextlib
import fcntl
import functools
import hashlib
import inspect
import logging
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, compiler_lock, event, runtime

from paramhub import _compile_times

F = TypeVar("F", bound=Callable[..., Any])
_LOCK_SECONDS, _POLL_SECONDS = 15.0, 0.02

if numba.config.DISABLE_JIT:
    raise ImportError("paramhub's kernels work only when compiled; unset NUMBA_DISABLE_JIT")


class _CompileListener(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        _compile_times.begin()

    def on_end(self, _: object) -> None:
        _compile_times.end()


# Numba holds this lock while it compiles, and also while it loads machine code from the disk.
event.register("numba:compiler_lock", _CompileListener())


def kernel(function: F, *, cache: bool = True) -> F:
    """Compiles a function on first use, releases the GIL while it runs, and keeps its machine code on disk."""
    compiled = _compiled(function, nogil=True)
    if cache:
        try:
            compiled._cache = _Cache(function)
            compiled.compile = compiled._cache.releasing(compiled.compile)
        except RuntimeError:  # Numba found no folder to write to, as in a container with a read-only file system.
            _warn_of_no_cache()
    return cast(F, compiled)


@functools.cache
def _warn_of_no_cache() -> None:
    logging.getLogger("paramhub").warning(
        "compiled code cannot be kept, so this process starts slowly; set NUMBA_CACHE_DIR to a folder that it may write"
    )


def inline(function: F, *, check_bounds: bool = False) -> F:
    """Compiles a function into the kernels that call it."""
    return cast(F, _compiled(function, forceinline=True, boundscheck=check_bounds, no_cpython_wrapper=True))


def _compiled(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    # Numba would compile the function anew for each constant that a kernel passes, which slows the first start.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, kwargs: template(tuple(map(numba.types.unliteral, args)), kwargs)
    return compiled


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, changed in four ways.

    Each signature has a file named by its hash, as processes that compile at once can mix up a shared index.
    A change in a neighbouring module counts, as its functions may be inlined. And a hit does not load Numba's
    compiler, which takes as long as importing Numba. Of processes that miss at once, one compiles and the others wait.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._locks = contextlib.ExitStack()

    def releasing(self, compile: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Makes `compile` release the file lock that a cache miss takes, even if compiling fails."""

        def compile_and_release(signature: Any) -> Any:
            with compiler_lock.global_compiler_lock, self._locks:
                return compile(signature)

        return compile_and_release

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if not (file := self._file(signature, context.codegen())).exists():
                self._lock(file)
            payload = pickle.loads(file.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        runtime.rtsys.initialize(context)
        return self._impl.rebuild(context, payload)

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        file = self._file(signature, result.codegen)
        draft = file.with_suffix(f".{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):  # If the disk is full, the next process compiles again.
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(caching.dumps(self._impl.reduce(result)))
            draft.replace(file)

    def _lock(self, file: Path) -> None:
        """Waits while another process compiles the same kernel. It may be frozen, so the wait is limited."""
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = self._locks.enter_context(file.with_name(f"{self._impl.filename_base}.lock").open("w"))
        for _ in range(round(_LOCK_SECONDS / _POLL_SECONDS)):
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if file.exists():
                break
            time.sleep(_POLL_SECONDS)
        return None

    def _file(self, signature: Any, codegen: Any) -> Path:
        source = _source_stamp(Path(inspect.getfile(self._py_func)).parent)
        key = repr((signature, codegen.magic_tuple(), numba.__version__, source))
        return Path(self._cache_path, f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc")


@functools.cache
def _source_stamp(folder: Path) -> str:
    files = sorted({Path(__file__), *folder.glob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
