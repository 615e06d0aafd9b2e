"""The interface on which training loops such as `paramhub.torch` and `fit` are built, beside the public one."""

import contextlib
import hashlib
import socket
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paramhub._client import whole
from paramhub._client.background import BackgroundStep
from paramhub._client.batch import Lookup
from paramhub._client.local import LocalReader
from paramhub._client.models import handle
from paramhub._client.parameter import Parameter
from paramhub._client.step_buffer import StepBuffer
from paramhub._client.table import Table
from paramhub._client.tensor import Tensor, setting
from paramhub._client.worker import Worker
from paramhub._core.rule import Rule
from paramhub._core.settings import ClusterConfig
from paramhub._core.spec import Change, Spec, TableSpec, TensorSpec
from paramhub._protocol import control, queries
from paramhub._stats.record import CounterName, Key
from paramhub._store.arrays import Floats
from paramhub._transport.sockets import host_towards, split_address

_NOTHING = np.empty(0, np.float32)


class WorkerAdapter:
    """What a training loop needs of a worker, and users do not."""

    def __init__(self, worker: Worker) -> None:
        self._session, self._stepper = worker._session, worker._stepper
        self._member, self._router = worker._member, worker._router

    @property
    def config(self) -> ClusterConfig:
        return self._member.config

    @property
    def restarted(self) -> bool:
        """Whether this rank goes on after its process died, or after its job resumed from a checkpoint."""
        return self._member.joined.resumed

    @property
    def is_launched(self) -> bool:
        """Whether the driver has started this worker, as it has all others. Then none waits for this process."""
        return Worker._launched is not None and Worker._launched._session is self._session

    @property
    def is_in_driver(self) -> bool:
        """Whether this worker is from `cluster.connect`."""
        return self._session.editor.publisher is not None

    def find(self, name: str) -> Spec | None:
        """The parameter of this name, if the cluster has one now."""
        with self.outside_compute():
            return self._session.reader.find(name)

    def names(self) -> list[str]:
        with self.outside_compute():
            return self._session.reader.names()

    def await_name(self, name: str) -> None:
        """Waits for another worker to create a parameter. It raises `KeyError` once none is left that could."""
        with self.outside_compute():
            self._router.open(control.Open(name, wait=True))

    def configure(self, name: str, change: Change) -> None:
        """Like `Tensor.configure`, for a caller that has checked the change itself."""
        self._session.configure(name, lambda _: change)

    def recreate(self, tensor: Tensor, values: ArrayLike) -> None:
        """Like `Tensor.assign`, but it also resets the optimiser's state and its count of rounds."""
        self._session.editor.perform(setting(queries.Create(tensor._spec), [(tensor._spec, values)]))

    def create(self, spec: Spec, rule: Rule, values: whole.Arrays | None, replace: bool) -> None:
        """Creates a parameter with its values in one action, unless one of this name exists and `replace` is False.

        With no `values`, it keeps those of the parameter that it replaces. The rule's state starts afresh.
        """
        with self._router.lock, self.outside_compute():
            if not rule._kind.built_in:
                self._session.publish(rule._kind)
            self._session.editor.create(spec, whole.creating(spec, values), replace)

    def reopen(self, name: str) -> Any:
        """A new handle of a parameter that has been replaced, by this worker or another."""
        spec = self.find(name)
        assert spec
        self._stepper.adopt(spec)
        return handle(self._session, spec)

    def current(self, name: str) -> Spec:
        """The spec of a parameter that this worker has opened, with the settings that it has given since."""
        return self._stepper.specs[name]

    def replace(self, replacements: Sequence[whole.Replacement]) -> None:
        """Makes all replacements at once. Of the workers that make the same within a round, the lowest rank wins."""
        digest = hashlib.sha256(repr(sorted((each.spec.name, each.part) for each in replacements)).encode())
        with self.outside_compute():
            self._session.editor.perform(whole.replacing(replacements), conflict_key=digest.hexdigest())

    def meet(self, offers: dict[str, int], everyone: bool = False) -> dict[int, dict[str, int]]:
        """Waits until no other worker is computing, and returns the offers of those that came here too, by rank.

        With `everyone`, the others train on without this worker until they come here, reach a barrier or leave.
        """
        return self._stepper.meet(offers, everyone)

    @property
    def has_remote_servers(self) -> bool:
        """Whether any server so far has shared no memory with this worker."""
        return self._router.has_remote_servers

    @property
    def is_beside_servers(self) -> bool:
        """Whether a server runs on this host."""
        servers = self._member.wait_for_servers().servers.values()
        return host_towards(self._member.endpoint.address) in {split_address(each.tcp)[0] for each in servers}

    def push(self, grads: Sequence[tuple[Tensor, Floats]]) -> None:
        """`Tensor.push` for hundreds of tensors."""

        def add(buffer: StepBuffer) -> None:
            for tensor, grad in grads:
                if grad.shape != (shape := tensor._spec.shape):
                    raise ValueError(f"the gradient for {tensor.name!r} must have shape {shape}, not {grad.shape}")
                buffer.add_values(tensor._layout, grad.ravel())

        if grads:
            self._stepper.push(add)

    def offer(self, tensor: Tensor, grad: Floats) -> None:
        """Says which flat gradient will likely be pushed in this step, so that it can leave now."""
        self._stepper.offer(tensor._layout, grad)

    def step(self, weight: float, clip: control.Clip | None) -> bool:
        """`Worker.step`, with a bound on the norm of the round's mean gradient."""
        return self._stepper.step(weight, clip)

    def in_background(self, work: Callable[[], None]) -> BackgroundStep:
        return BackgroundStep(self._stepper, self._router.lock, work)

    @property
    def deals_tasks(self) -> bool:
        return self._stepper.tasks.is_in_use

    def before_leaving(self, callback: Callable[[], None]) -> None:
        """Keeps `callback` until the worker leaves, and then calls it unless there was an exception. It may step."""
        self._stepper.before_leaving = callback

    def around_saved(self, manager: Callable[[bool], contextlib.AbstractContextManager[None]]) -> None:
        """`worker.save` runs inside `manager(False)`, and `worker.load` inside `manager(True)`."""
        self._stepper.around_saved = manager

    @property
    def has_left(self) -> bool:
        """Ask only after `before_leaving`."""
        return self._stepper.before_leaving is None

    def latest_round(self) -> int:
        return self._session.reader.latest_round()

    def unclaimed(self) -> list[str]:
        """The parameters that were loaded, and that no worker has opened since."""
        with self.outside_compute():
            return self._member.call(control.ListNames(unclaimed=True), control.Names).names

    def prefetch(self, tensors: Sequence[Tensor]) -> None:
        """`Worker.prefetch` for hundreds of tensors."""
        self._stepper.prefetch((), [(tensor._layout, _NOTHING) for tensor in tensors], False)

    def count(self, name: CounterName, amount: int) -> None:
        self._member.recorder.count(name, amount)

    def outside_compute(self, key: Key | None = None) -> contextlib.AbstractContextManager[None]:
        """Keeps a stretch of time out of `worker.compute`, and records it under `key`."""
        return self._stepper.timer.outside_compute(key)

    def watch(self, sock: socket.socket) -> None:
        """Ends every wait on this socket when the worker loses its cluster."""
        self._member.view.watch(sock)

    def check(self) -> None:
        """Raises `ClusterLost` if the worker has lost its cluster."""
        self._member.view.check()


def spec_of(parameter: Parameter[TableSpec] | Parameter[TensorSpec]) -> Spec:
    """The spec that a handle was opened with."""
    return parameter._spec


def are_joined(*handles: Table | Lookup) -> bool:
    """Whether these come from one worker or one loaded model, so that one request can serve them all."""
    return all(each._session is handles[0]._session for each in handles)


def round_of(parameter: Table | Tensor) -> tuple[int, int]:
    """The number of rounds that the model of a handle is at, and one that tells a follower's states apart."""
    reader = parameter._session.reader
    return reader.latest_round(), reader.states if isinstance(reader, LocalReader) else 0


def read_part(parameter: Table | Tensor, part: queries.Part, only_rounds: bool = False) -> tuple[whole.Arrays, int]:
    """A copy of all of a parameter's values, state or admission counts, and the number of its rounds."""
    if only_rounds:
        return whole.Arrays(_NOTHING), whole.count_rounds(parameter._session.reader, parameter._spec)
    return whole.read(parameter._session.reader, parameter._spec, part)


def pull_into(tensors: Sequence[Tensor], outs: Sequence[Floats]) -> None:
    """Pulls tensors of one worker, driver or saved model into flat float32 arrays, in one request to each server."""
    if tensors:
        tensors[0]._session.pull((), [(tensor._layout, out) for tensor, out in zip(tensors, outs, strict=True)])
