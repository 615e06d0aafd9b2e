"""Quicker imports of Numba and torch."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection(own_process: bool = False) -> Iterator[None]:
    """These imports create many objects that never become garbage, and scanning them slows start-up and exit.

    In a process that paramhub has started, later collections skip those objects too.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if own_process or gc.get_freeze_count():
            gc.freeze()
        if was_collecting:
            gc.enable()
