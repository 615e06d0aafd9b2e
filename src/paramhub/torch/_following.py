"""`follow`: a model that stays current with a folder of checkpoints."""

import os
import threading
from typing import Any

from torch import nn

from paramhub._client.follower import Follower, Subscriber
from paramhub._client.saved import ServedDtype, served_dtype
from paramhub.torch._embedding import TableModule
from paramhub.torch._loading import load, matched


def follow(model: nn.Module, path: "str | os.PathLike[str]", *, dtype: ServedDtype | None = None) -> Follower:
    """Fills a model from a folder of checkpoints, and keeps all of it current.

    Each call of the model, or of one of its direct children, sees one round, dense weights included. For several calls
    or another method, use `with follower.read():`. If the folder has no checkpoint yet, calls wait for the first. A
    state that does not fit the model is not served, and shows as the `error` of `follower.status()`.

    Args:
        model: The module to fill.
        path: As for `ph.follow`.
        dtype: As for `ph.follow`.

    Returns:
        The follower. Use it in a `with` block, or call its `close`.

    Raises:
        CheckpointError: The folder's present state is damaged, or does not fit the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
    subscriber = Subscriber(lambda source: matched(model, source), lambda source: load(model, source))
    follower = Follower(path, served_dtype(dtype), subscriber)
    try:
        follower._await_present_state()
    except BaseException:
        follower.close()
        raise
    calls = _Calls(follower)
    for module in (model, *(each for each in model.children() if not isinstance(each, TableModule))):
        for hook in module._forward_pre_hooks.values():
            if isinstance(earlier := getattr(hook, "__self__", None), _Calls):  # An earlier follower gives way.
                earlier.stop()
        module.register_forward_pre_hook(calls.begin, prepend=True)
        module.register_forward_hook(calls.end, always_call=True)
    return follower


class _Calls:
    """Hooks that keep deltas out for the length of a call. Those of a copy of the model do nothing."""

    def __init__(self, follower: Follower | None) -> None:
        self._follower, self._open = follower, threading.local()

    def begin(self, *_: Any) -> None:
        if self._follower:
            vars(self._open).setdefault("keys", []).append(key := object())
            self._follower._enter(key, None, even_closed=True)

    def end(self, *_: Any) -> None:
        if self._follower and (keys := vars(self._open).get("keys")):
            self._follower._lock.leave(keys.pop())

    def stop(self) -> None:
        if self._follower:
            self._follower.close()
            self._follower = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls, (None,)
