"""`Tensor`: a dense array, cut into blocks over the servers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from paramhub._client import inputs
from paramhub._client.editor import Staging
from paramhub._client.inputs import FLOAT32
from paramhub._client.parameter import Parameter
from paramhub._client.plan import TensorLayout
from paramhub._client.session import Session
from paramhub._client.set_up import Call
from paramhub._client.step_buffer import StepBuffer
from paramhub._core.spec import TensorSpec
from paramhub._protocol import queries
from paramhub._store import moves
from paramhub._store.arrays import Floats
from paramhub._store.placement import tensor_range
from paramhub._transport.link import ShardRequest
from paramhub._transport.memory import NO_IDS, Buffer, Region


class Tensor(Parameter[TensorSpec]):
    """A float32 array of any shape. Get one from `worker.tensor`, `cluster[name]` or `ph.load`."""

    def __init__(self, session: Session, spec: TensorSpec) -> None:
        super().__init__(session, spec)
        self._layout = TensorLayout(spec)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that it was declared with."""
        return self._spec.shape

    def pull(self, out: Floats | None = None) -> Floats:
        """Reads the values. Nothing is sent if this worker already has the latest.

        Args:
            out: A float32 array of the tensor's shape to fill, in place of a new one.

        Returns:
            The values.
        """
        if out is None:
            out = np.empty(self.shape, FLOAT32)
        elif not isinstance(out, np.ndarray) or out.dtype != FLOAT32:
            raise TypeError(f"out must be a NumPy array of float32, not {getattr(out, 'dtype', type(out).__name__)}")
        elif out.shape != self.shape or not out.flags.writeable:
            raise ValueError(f"out must be writeable and have shape {self.shape}; it has shape {out.shape}")
        if out.flags.c_contiguous:
            self._session.pull((), ((self._layout, np.asarray(out).reshape(-1)),))
        else:
            out[...] = self.pull()
        return out

    def push(self, grad: ArrayLike) -> None:
        """Adds a gradient to this worker's current step. Several pushes are summed before the rule runs.

        Args:
            grad: An array of the tensor's shape.
        """
        values = inputs.floats(grad, self._spec.shape, "the gradient for", self._spec.name)
        self._session.stepper.push(StepBuffer.add_values, self._layout, values)

    def assign(self, values: ArrayLike) -> None:
        """Sets the values between two rounds. The optimiser's state stays as it is.

        Args:
            values: An array of the tensor's shape.
        """
        flat = inputs.floats(values, self.shape, "the values of", self.name)
        staging = setting(queries.Assign([self.name]), [(self._spec, flat.reshape(self.shape))])
        self._session.editor.perform(staging, call=Call(self.name, "assign", (flat,)))


def setting(action: queries.Assign | queries.Create, tensors: Sequence[tuple[TensorSpec, ArrayLike]]) -> Staging:
    """Stages an action that gives tensors these values."""
    flat = [inputs.floats(values, spec.shape, "the values of", spec.name) for spec, values in tensors]
    for (spec, _), values in zip(tensors, flat, strict=True):
        if not moves.all_finite(values):
            raise ValueError(f"the values of {spec.name!r} have NaN or infinity")

    def staging(region: Region, shards: int) -> list[ShardRequest]:
        buffers: list[list[Buffer]] = [[] for _ in range(shards)]
        for (spec, _), values in zip(tensors, flat, strict=True):
            staged = region.take(len(values), FLOAT32)
            staged.array[:] = values
            for shard in range(shards):
                buffers[shard] += NO_IDS, staged.part(*tensor_range(spec, shard, shards))
        return [ShardRequest(shard, action, buffers[shard]) for shard in range(shards)]

    return staging
