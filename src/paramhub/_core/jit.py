"""Numba's decorators, typed, with the options that every kernel shares."""

import contextlib
import fcntl
import functools
import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, compiler, compiler_lock, event, registry, typed_passes, untyped_passes

from paramhub._core import compile_times, linking

F = TypeVar("F", bound=Callable[..., Any])
_LOCK_SECONDS, _POLL_SECONDS = 15.0, 0.02

if numba.config.DISABLE_JIT:
    raise ImportError("paramhub's kernels work only when compiled; unset NUMBA_DISABLE_JIT")


class _CompileListener(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        compile_times.begin()

    def on_end(self, _: object) -> None:
        compile_times.end()


# Numba holds this lock while it compiles, and also while it loads machine code from the disk.
event.register("numba:compiler_lock", _CompileListener())


def kernel(function: F, *, cache: bool = True, nogil: bool = True) -> F:
    """Compiles a function on first use, releases the GIL while it runs, and keeps its machine code on disk."""
    compiled = _compiled(function, nogil=nogil, _nrt=True)
    compiled._cache = _Cache(function) if cache else compiled._cache
    # Another kernel gets a twin to link in, which needs no machine code of its own.
    compiled.__class__, compiled.twin = _Kernel, _compiled(function, no_cpython_wrapper=True, _nrt=True)
    return cast(F, compiled)


def brief_kernel(function: F) -> F:
    """A kernel that keeps the GIL, since it takes less time than handing that to another thread and back."""
    return kernel(function, nogil=False)


def awaits_compiling(function: Callable[..., Any]) -> bool:
    """Whether a kernel has never been compiled, and another process with this cache would get it if this one did so."""
    writable = _cache_folders(Path(inspect.getfile(cast(Any, function).py_func)))[1]
    return writable is not None and not is_compiled(function)


def is_compiled(function: Callable[..., Any]) -> bool:
    """Whether this process or the disk has machine code for a kernel."""
    return bool(cast(Any, function).overloads) or not cast(Any, function)._cache.is_empty()


class _Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    twin: Any

    @property
    def _numba_type_(self) -> Any:
        return self.twin._numba_type_

    def compile(self, signature: Any) -> Any:
        """Releases the file lock that a cache miss takes, even if compiling fails."""
        with (
            compiler_lock.global_compiler_lock,
            getattr(self._cache, "locks", contextlib.nullcontext()),
            linking.lazily(),
        ):
            return super().compile(signature)


def inline(function: F, *, makes_arrays: bool = False, check_bounds: bool = False, disjoint: bool = False) -> F:
    """Compiles a function into the kernels that call it.

    Args:
        makes_arrays: Whether it may allocate an array, return one, or call a kernel that returns one. Numba then
            counts references in each call, with atomic instructions that would slow a loop over rows.
        disjoint: Whether its arrays surely share no memory.
    """
    options = {"forceinline": True, "boundscheck": check_bounds, "no_cpython_wrapper": True, "_nrt": makes_arrays}
    return cast(F, _compiled(function, _Disjoint if disjoint else _Compiler, **options))


def inline_with_arrays(function: F) -> F:
    return inline(function, makes_arrays=True)


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    """Skips two slow passes for paramhub's own functions, which have neither closures nor array expressions."""

    def compile_extra(self, function: Any) -> Any:
        self._is_own = Path(function.__code__.co_filename).is_relative_to(Path(__file__).parents[1])
        return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        if self._is_own:
            needless = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites
            pipeline.passes = [each for each in pipeline.passes if each[0] not in needless]
            pipeline.finalize()
        return [pipeline]


class _Disjoint(_Compiler):
    """Spares a short loop the test of whether its arrays overlap, which takes as long as its arithmetic."""

    def compile_extra(self, function: Any) -> Any:
        self.state.flags.noalias = True
        return super().compile_extra(function)


def _compiled(function: Callable[..., Any], pipeline: type = _Compiler, **options: Any) -> Any:
    compiled = numba.njit(error_model="numpy", no_cfunc_wrapper=True, pipeline_class=pipeline, **options)(function)
    # Numba would compile the function anew for each constant that a kernel passes, which slows the first start.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, kwargs: template(tuple(map(numba.types.unliteral, args)), kwargs)
    return compiled


class _Cache(caching.NullCache):  # type: ignore[misc]
    """Compiled code on the disk. It differs from Numba's own cache in five ways.

    Each signature has a file named by its hash, as processes that compile at once can mix up a shared index.
    A change in a neighbouring module counts, as its functions may be inlined. A hit does not load Numba's compiler,
    which takes as long as importing Numba. Of processes that miss at once, one compiles and the others wait. And
    folders that cannot be written are still read, as one may have been filled when a container's image was built.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Path(inspect.getfile(function))
        name, python = re.sub("[<>]", "", function.__qualname__), sys.implementation.cache_tag
        self._name = f"{self._source.stem}.{name}-{function.__code__.co_firstlineno}.{python}{sys.abiflags}"
        self.locks = contextlib.ExitStack()

    def load_overload(self, signature: Any, context: Any) -> Any:
        name, (read_only, writable) = self._file_name(signature, context.codegen()), _cache_folders(self._source)
        for folder in filter(None, (*read_only, writable)):
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                if folder == writable and not (folder / name).exists():
                    self._lock(folder / name)
                payload = pickle.loads((folder / name).read_bytes())
                return compiler.CompileResult._rebuild(context, *payload)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.lifted or result.library.has_dynamic_globals:  # Such code holds addresses in this process.
            return
        if not (folder := _cache_folders(self._source)[1]):
            _warn_of_no_cache()
            return
        file = folder / self._file_name(signature, result.codegen)
        draft = file.with_suffix(f".{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):  # If the disk is full, the next process compiles again.
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(caching.dumps(result._reduce()))
            draft.replace(file)

    def is_empty(self) -> bool:
        read_only, writable = _cache_folders(self._source)
        pattern = f"{self._stem(registry.cpu_target.target_context.codegen())}.*.nbc"
        return not any(any(folder.glob(pattern)) for folder in filter(None, (*read_only, writable)))

    def _lock(self, file: Path) -> None:
        """Waits while another process compiles the same kernel. It may be frozen, so the wait is limited."""
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = self.locks.enter_context(file.with_name(f"{self._name}.lock").open("w"))
        for _ in range(round(_LOCK_SECONDS / _POLL_SECONDS)):
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if file.exists():
                break
            time.sleep(_POLL_SECONDS)
        return None

    def _file_name(self, signature: Any, codegen: Any) -> str:
        return f"{self._stem(codegen)}.{_digest(signature)}.nbc"

    def _stem(self, codegen: Any) -> str:
        return f"{self._name}.{_digest((codegen.magic_tuple(), numba.__version__, _source_stamp(self._source.parent)))}"


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:20]


@functools.cache
def _cache_folders(source: Path) -> tuple[list[Path], Path | None]:
    """Of the folders that Numba would try for a module's code: the read-only ones, and the first writable one.

    They are NUMBA_CACHE_DIR, the package's `__pycache__` and the user's cache.
    """
    kinds = [caching.UserProvidedCacheLocator] if numba.config.CACHE_DIR else []
    kinds += caching.InTreeCacheLocator, caching.UserWideCacheLocator
    if chosen := numba.config.CACHE_LOCATOR_CLASSES:
        kinds = [kind for kind in kinds if kind.__name__ in chosen]
    folders = [Path(kind(kernel, str(source)).get_cache_path()) for kind in kinds]  # The function makes no difference.
    return [each for each in folders if not _is_writable(each)], next(filter(_is_writable, folders), None)


def _is_writable(folder: Path) -> bool:
    """Whether the folder can be written to, or made."""
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


@functools.cache
def _warn_of_no_cache() -> None:
    logging.getLogger("paramhub").warning(
        "compiled code cannot be kept, so this process starts slowly; set NUMBA_CACHE_DIR to a folder that it may write"
    )


@functools.cache
def _source_stamp(folder: Path) -> str:
    """Kernels inline those of their neighbours and of the store, and take constants from a few other modules."""
    package = Path(__file__).parents[1]
    others = "_core/jit.py", "_core/linking.py", "_core/limits.py", "_protocol/queries.py", "_transport/memory.py"
    files = sorted({*folder.glob("*.py"), *package.glob("_store/*.py"), *(package / each for each in others)})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
