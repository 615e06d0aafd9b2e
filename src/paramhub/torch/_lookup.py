"""The one path of every look-up: any number of modules, one request, one autograd node."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from paramhub._client.adapter import are_joined
from paramhub._client.batch import Lookup, TableBatch
from paramhub._client.inputs import FLOAT32
from paramhub._store import pooling
from paramhub._store.arrays import Floats, Ids
from paramhub.torch._host import to_host
from paramhub.torch._parameter import TableParameter
from paramhub.torch._reads import DistinctRead, Landing, Read
from paramhub.torch._sparse_rows import Share, SparseRows

if TYPE_CHECKING:
    from paramhub.torch._embedding import TableModule

_F = TypeVar("_F", bound=Callable[..., Any])

CANNOT_TRACE = (
    "a look-up in a paramhub table cannot be part of a graph, as its rows are outside the model; "
    "trace, script or export paramhub.torch.freeze(model)"
)
CANNOT_TRANSFORM = (
    "a look-up in a paramhub table cannot be vectorised, transformed by torch.func or given another weight, as its "
    "rows are outside the model; use torch.autograd.grad on one output at a time, or look the rows up first and "
    "transform a function of them"
)


def outside_graph(function: _F) -> _F:
    """Makes `torch.compile` break its graph at this function, and run it as it is."""
    return cast(_F, torch.compiler.disable(function, reason=CANNOT_TRACE))  # type: ignore[no-untyped-call]


def refuse_tracing() -> None:
    """A trace would record the rows of its example as constants."""
    if torch.jit.is_tracing() or get_proxy_mode():  # type: ignore[attr-defined,no-untyped-call]
        raise RuntimeError(CANNOT_TRACE)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(CANNOT_TRANSFORM)


def look_up(modules: Sequence["TableModule"], reads: Sequence[Read]) -> Sequence[torch.Tensor]:
    """The output of each module for its read."""
    batch, parameters, final = _prepare(modules, reads)
    if not batch:  # Some of the rows are in this process, and others are not.
        return [look_up([module], [read])[0] for module, read in zip(modules, reads, strict=True)]
    outputs = _apply((batch, parameters, final, torch.is_grad_enabled()), *parameters)
    if DistinctRead not in map(type, final):
        return outputs
    return [
        read.finish(rows) if type(read) is DistinctRead else rows for read, rows in zip(final, outputs, strict=True)
    ]


def prefetch(modules: Sequence["TableModule"], reads: Sequence[Read], stale: bool) -> None:
    if modules[0]._parameter.rows.next_step_commits:
        batch, _, final = _prepare(modules, reads)
        if batch:
            batch.prefetch(*_joined(final), stale=stale)


def _prepare(
    modules: Sequence["TableModule"], reads: Sequence[Read]
) -> tuple[TableBatch | None, list[TableParameter], list[Read]]:
    """The tables' batch, or None if one request cannot read them; their parameters; and the reads for their outputs."""
    parameters, tables, zeros, final = [], [], [], []
    for module, read in zip(modules, reads, strict=True):
        parameters.append(parameter := module._parameter)
        tables.append(parameter.rows.table_to_read())
        zeros.append(module.missing == "zeros" and not module.training)
        final.append(read.for_output(parameter.rows.like))
    first = parameters[0].rows
    if not first.last_batch or first.last_batch[0] != (tables, zeros):
        first.last_batch = (tables, zeros), TableBatch(tables, zeros) if are_joined(*tables) else None
    return first.last_batch[1], parameters, final


class _LookUp(torch.autograd.Function):
    """Pulls and pools. Its tensors are the modules' parameters, which get only tokens; see `Gradient`."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[TableBatch, list[TableParameter], Sequence[Read], bool], *_: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        batch, parameters, reads, records_graph = call
        outputs, landings = _outputs_for(reads)
        bags, jobs, overlaid = [], [], False
        for read, output, parameter in zip(reads, outputs, parameters, strict=True):
            bags.append(its := read.bags())
            jobs.append((*its, output.data_ptr(), read.dim))
            overlaid |= parameter.rows.held is not None

        def pool(rows: Floats, positions: Ids) -> None:
            start = 0
            for parameter, read in zip(parameters, reads, strict=True) if overlaid else ():
                parameter.rows.overlay(read.ids, rows[start : (start := start + len(read.ids) * read.dim)])
            pooling.pool(rows, positions, jobs, torch.get_num_threads() > 1)

        plan = batch.pull(*_joined(reads), pool, not overlaid)
        for parameter in parameters:
            parameter.rows.require_current()
        for numbers, landing in landings:
            for number, rows in zip(numbers, landing.on_device(), strict=True):
                outputs[number] = rows
        if records_graph and any(needed := ctx.needs_input_grad[1:]):
            ctx.parameters, ctx.reads, ctx.bags, ctx.lookup = parameters, reads, bags, Lookup(batch.session, plan)
            ctx.set_materialize_grads(False)  # An unused output must not push zeros, which Adam would count as a step.
            if not all(needed):
                ctx.mark_non_differentiable(*(output for output, need in zip(outputs, needed, strict=True) if not need))
        return tuple(outputs)

    @staticmethod
    @outside_graph
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        matrices, jobs = [], []  # The jobs point into the matrices.
        for bags, grad in zip(ctx.bags, grads, strict=True):
            if grad is None:
                jobs.append((*bags, 0, 0))
            else:
                matrices.append(matrix := _as_matrix(grad))
                jobs.append((*bags, matrix.data_ptr(), matrix.stride(0)))
        sums = ctx.lookup.spread(jobs, torch.get_num_threads() > 1)
        tokens: list[torch.Tensor | None] = [None] * len(grads)
        # Autograd visits separate calls from the last to the first. The same order gives a shared table the same bits.
        for number in reversed(range(len(grads))):
            if (grad := grads[number]) is not None:
                parameter, constant_id = ctx.parameters[number], ctx.reads[number].constant_id
                rows = SparseRows(parameter.rows.like, parameter.rows.vocabulary, Share(sums, number))
                if constant_id is not None and not (kept := rows.ids != constant_id).all():
                    rows = rows.with_rows(rows.ids[kept], rows.rows[torch.from_numpy(kept)])
                tokens[number] = parameter.gradient.send(rows, grad)
        return None, *tokens


# `Function.apply` would first look for transforms of `torch.func` in Python, which `refuse_tracing` has done.
_apply: Callable[..., Sequence[torch.Tensor]] = super(torch.autograd.Function, _LookUp).apply


def _outputs_for(reads: Sequence[Read]) -> tuple[list[torch.Tensor], list[tuple[list[int], Landing]]]:
    """Returns host memory for each read's output, and the numbers of the reads that lie in each device's landing."""
    outputs: list[torch.Tensor] = []
    by_device: dict[torch.device, list[int]] = {}
    for read in reads:
        if type(read) is DistinctRead:
            by_device.setdefault(read.like.device, []).append(len(outputs))
            outputs.append(read.like)
        else:
            outputs.append(torch.from_numpy(np.empty(read.shape, FLOAT32)))
    landings = []
    for device, numbers in by_device.items():
        landings.append(
            (numbers, landing := Landing([cast(DistinctRead, reads[number]) for number in numbers], device))
        )
        for number, part in zip(numbers, landing.on_host, strict=True):
            outputs[number] = part
    return outputs, landings


def _as_matrix(grad: torch.Tensor) -> torch.Tensor:
    """Returns a gradient as rows of float32 on the host. Rows with gaps between them, as from `cat`, need no copy."""
    if torch._C._functorch.is_legacy_batchedtensor(grad):  # as from `is_grads_batched=True`
        raise RuntimeError(CANNOT_TRANSFORM)
    if type(grad) is not torch.Tensor or grad.layout is not torch.strided or not grad.is_cpu or grad.is_neg():
        grad = torch.from_numpy(to_host(grad))
    elif not grad.data_ptr():  # A tensor of zeros may have no memory.
        grad = torch.zeros_like(grad, memory_format=torch.contiguous_format)
    matrix = grad if grad.ndim == 2 else grad.reshape(-1, grad.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _joined(reads: Sequence[Read]) -> tuple[Ids, list[int]]:
    if len(reads) == 1:
        return reads[0].ids.copy(), [len(reads[0].ids)]
    ids = [read.ids for read in reads]
    return np.concatenate(ids), list(map(len, ids))
