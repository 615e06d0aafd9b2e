"""The one path of every look-up: any number of modules, one request, one autograd node."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from paramhub._client.adapter import are_joined
from paramhub._client.batch import Lookup, TableBatch
from paramhub._client.table import Table
from paramhub._store import pooling
from paramhub._store.arrays import Floats, Ids
from paramhub.torch._host import to_host
from paramhub.torch._parameter import TableParameter
from paramhub.torch._reads import DistinctRead, Landing, Read
from paramhub.torch._rows import TableRows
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
    parameters = [module._parameter for module in modules]
    if not (batch := _batch_of(modules, parameters)):  # Some of the rows are in this process, and others are not.
        return [look_up([module], [read])[0] for module, read in zip(modules, reads, strict=True)]
    reads = _for_outputs(reads, parameters)
    outputs = _LookUp.apply((batch, parameters, reads, torch.is_grad_enabled()), *parameters)  # type: ignore[no-untyped-call]
    return [
        read.finish(rows) if type(read) is DistinctRead else rows for read, rows in zip(reads, outputs, strict=True)
    ]


def prefetch(modules: Sequence["TableModule"], reads: Sequence[Read], stale: bool) -> None:
    parameters = [module._parameter for module in modules]
    if parameters[0].rows.next_step_commits and (batch := _batch_of(modules, parameters)):
        batch.prefetch(*_joined(_for_outputs(reads, parameters)), stale=stale)


class _LookUp(torch.autograd.Function):
    """Pulls and pools. Its tensors are the modules' parameters, which get only tokens; see `Gradient`."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[TableBatch, list[TableParameter], Sequence[Read], bool], *_: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        batch, parameters, reads, records_graph = call
        tables, bags, needed = (
            [each.rows for each in parameters],
            [read.bags() for read in reads],
            ctx.needs_input_grad[1:],
        )
        outputs, landings = _outputs_for(reads, tables)
        jobs = [(*each, output.data_ptr(), each.dim) for each, output in zip(bags, outputs, strict=True)]
        overlaid = any(table.held for table in tables)

        def pool(rows: Floats, positions: Ids) -> None:
            start = 0
            for table, read in zip(tables, reads, strict=True) if overlaid else ():
                table.overlay(read.ids, rows[start : (start := start + len(read.ids) * read.dim)])
            pooling.pool(rows, positions, jobs, torch.get_num_threads() > 1)

        plan = batch.pull(*_joined(reads), pool, merged=not overlaid)
        for table in tables:
            table.require_current()
        for numbers, landing in landings:
            for number, rows in zip(numbers, landing.on_device(), strict=True):
                outputs[number] = rows
        if records_graph and any(needed):
            ctx.parameters, ctx.reads, ctx.bags, ctx.lookup = parameters, reads, bags, Lookup(batch.session, plan)
            ctx.set_materialize_grads(False)  # An unused output must not push zeros, which Adam would count as a step.
            if not all(needed):
                ctx.mark_non_differentiable(*(output for output, need in zip(outputs, needed, strict=True) if not need))
        return tuple(outputs)

    @staticmethod
    @outside_graph
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        matrices = [None if grad is None else _as_matrix(grad) for grad in grads]
        jobs = [
            (*bags, 0, 0) if matrix is None else (*bags, matrix.data_ptr(), matrix.stride(0))
            for bags, matrix in zip(ctx.bags, matrices, strict=True)
        ]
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


def _for_outputs(reads: Sequence[Read], parameters: list[TableParameter]) -> list[Read]:
    return [read.for_output(parameter.rows.like) for read, parameter in zip(reads, parameters, strict=True)]


def _outputs_for(
    reads: Sequence[Read], tables: list[TableRows]
) -> tuple[list[torch.Tensor], list[tuple[list[int], Landing]]]:
    """Returns host memory for each read's output, and the numbers of the reads that lie in each device's landing."""
    outputs, by_device = list[torch.Tensor](), dict[torch.device, list[int]]()
    for read, table in zip(reads, tables, strict=True):
        if type(read) is DistinctRead:
            by_device.setdefault(read.like.device, []).append(len(outputs))
            outputs.append(table.like)
        else:
            outputs.append(torch.from_numpy(np.empty(read.shape, np.float32)))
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


def _batch_of(modules: Sequence["TableModule"], parameters: list[TableParameter]) -> TableBatch | None:
    """None if the tables cannot be read with one request."""
    tables: list[Table] = [each.rows.table_to_read() for each in parameters]
    first, key = parameters[0].rows, (tables, [module._reads_zeros for module in modules])
    if not first.last_batch or first.last_batch[0] != key:
        first.last_batch = key, TableBatch(*key) if are_joined(*tables) else None
    return cast(TableBatch | None, first.last_batch[1])


def _joined(reads: Sequence[Read]) -> tuple[Ids, list[int]]:
    ids = [read.ids for read in reads]
    return ids[0].copy() if len(ids) == 1 else np.concatenate(ids), list(map(len, ids))
