"""Finds the rows with the greatest dot products, for many queries at once."""

from collections.abc import Iterable

import numpy as np

from paramhub._core.jit import inline, kernel
from paramhub._store.arrays import Floats, Ids
from paramhub._store.intrinsics import pointer

NO_ID = 2**63 - 1  # It fills the places for which there are too few rows, with a score of minus infinity.
_QUERIES, _SCORES = 512, 1 << 20  # A block of scores has at most this many queries, and stays in the cache.
_RUN = 64  # This many scores are first tested together, as nearly all are too low.


def top_k(
    chunks: Iterable[tuple[np.ndarray, ...]], queries: Floats, k: int, excluded: Ids, edges: Ids
) -> tuple[Ids, Floats]:
    """Returns each query's best ids and scores, in no order. Of equal scores, the lower id is better.

    Query q leaves out `excluded[edges[q] : edges[q + 1]]`, which are in order.
    """
    ids, scores = np.full((len(queries), k), NO_ID), np.full((len(queries), k), -np.inf, np.float32)
    step, buffer = _SCORES // max(min(len(queries), _QUERIES), 1), np.empty(_SCORES, np.float32)
    for its_ids, rows in chunks:
        for first in range(0, len(queries), _QUERIES):
            some = slice(first, first + _QUERIES)
            for start in range(0, len(rows), step):
                shape = len(queries[some]), len(rows[start : start + step])
                block = buffer[: shape[0] * shape[1]]
                with np.errstate(all="ignore"):
                    np.matmul(queries[some], rows[start : start + step].T, out=block.reshape(shape))
                heaps = ids[some].reshape(-1), scores[some].reshape(-1)
                _offer(block, its_ids[start : start + step], *heaps, k, excluded, edges[first:])
    return ids, scores


@inline
def _is_worse(score: float, id: int, other_score: float, other_id: int) -> bool:
    return (score < other_score) | ((score == other_score) & (id > other_id))


@kernel
def _offer(block: Floats, ids: Ids, best_ids: Ids, best_scores: Floats, k: int, excluded: Ids, edges: Ids) -> None:
    """Each query's best are a heap with the worst first."""
    for q in range(len(best_ids) // k):
        its, heap, heap_ids = pointer(block, q * len(ids)), pointer(best_scores, q * k), pointer(best_ids, q * k)
        for start in range(0, len(ids), _RUN):
            worst, any_good = heap[0], start + _RUN > len(ids)
            if not any_good:
                for j in range(_RUN):
                    any_good |= its[start + j] >= worst
            for j in range(start, min(start + _RUN, len(ids)) if any_good else 0):
                score, id = its[j], ids[j]
                if not _is_worse(heap[0], heap_ids[0], score, id):
                    continue
                low, high = edges[q], edges[q + 1]
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if excluded[middle] < id else (low, middle)
                if low < edges[q + 1] and excluded[low] == id:
                    continue
                at = 0
                while 2 * at + 1 < k:
                    child = 2 * at + 1
                    if child + 1 < k and _is_worse(heap[child + 1], heap_ids[child + 1], heap[child], heap_ids[child]):
                        child += 1
                    if not _is_worse(heap[child], heap_ids[child], score, id):
                        break
                    heap[at], heap_ids[at], at = heap[child], heap_ids[child], child
                heap[at], heap_ids[at] = score, id
