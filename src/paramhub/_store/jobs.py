"""A job is a run of a table's rows or of a tensor's blocks, for the loop of a rule.

The steps of a round are never summed into memory. Each row has a chain of terms, one for each step that pushed it, and
the loop adds those up just before the rule runs on that row.
"""

from collections.abc import Iterator

import numpy as np

from paramhub._core.jit import inline, kernel
from paramhub._store.arrays import Floats
from paramhub._store.descriptor import Record, Records, floats_at, ids_at, record_type
from paramhub._store.intrinsics import add_row, array_at, copy_row, prefetch_row, rescale_row

JOB = record_type(
    *("values_at", "state_at", "stride", "state_stride"),  # Row r starts `r * stride` values into its array.
    *("count", "rows_at"),  # the numbers of the rows to update
    "grads_at",  # a gradient for each of them, if the round's one step is used as it is
    *("heads_at", "terms_at"),  # otherwise, the number of each row's first term, and all terms
    *("width", "t"),
    *("ids_at", "key"),  # With `t`, they seed the rounding of a table's 16-bit values.
    "powers_at",  # 0 unless the rows decay. Each row's stamp then lies just before its state.
    "cost",  # of each row, in consecutive values
    "hooked",  # 1 if the shard's Python methods must be called before and after the job
    "overflowed",  # The loop sets this to 1 if a row is no longer finite.
    floats=("divisor", "factor"),  # A sum is divided by the first, or by its weights if that is 0, and then clipped.
)
TERM = record_type("grad_at", "next", floats=("weight",))  # The last term of a chain has 0 as its `next`.
TERM_WORDS = TERM.itemsize // 8
_PIECE = 2**20  # values


@inline
def sum_terms(job: Record, i: int, out: Floats, at: int) -> None:
    """Writes the round's gradient of a job's row number `i` to `out`, from position `at`."""
    if not job.heads_at:
        copy_row(out, at, floats_at(job.grads_at, 0), i * job.width, job.width)
        return
    terms = array_at(job.terms_at, 0, TERM)
    term = terms[np.uint64(ids_at(job.heads_at, 0)[np.uint64(i)])]
    width, weights = job.width, term.weight
    add_row(out, at, floats_at(term.grad_at, 0), 0, width, term.weight, True)
    while term.next:
        term = terms[np.uint64(term.next)]
        add_row(out, at, floats_at(term.grad_at, 0), 0, width, term.weight, False)
        weights += term.weight
    divisor = job.divisor if job.divisor else weights
    if divisor != 1 or job.factor != 1:
        rescale_row(out, at, width, divisor, job.factor)


@inline
def prefetch_terms(job: Record, i: int) -> None:
    """Starts to load a row's second term, if it has one. First terms mostly follow one another in memory."""
    terms, head = array_at(job.terms_at, 0, TERM), ids_at(job.heads_at, 0)[np.uint64(i)]
    prefetch_row(floats_at(terms[np.uint64(max(terms[np.uint64(head)].next, head))].grad_at, 0), 0, job.width)


def gradients(jobs: Records) -> Iterator[Floats]:
    """Yields the gradients that these jobs would apply, a few whole rows at a time."""
    for number, (count, width) in enumerate(jobs[["count", "width"]].tolist()):
        for start in range(0, count, step := max(_PIECE // max(width, 1), 1)):
            stop = min(start + step, count)
            _sum_rows(jobs, number, start, stop, out := np.empty((stop - start) * width, np.float32))
            yield out


@kernel
def _sum_rows(jobs: Records, number: int, start: int, stop: int, out: Floats) -> None:
    for i in range(start, stop):
        sum_terms(jobs[number], i, out, (i - start) * jobs[number].width)
