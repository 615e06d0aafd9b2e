"""Which batches make up each step of each worker. It depends on no timing, so a resumed fit finds its place."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Balance = Literal["min", "mean", "max", "scale"]


@dataclass(frozen=True)
class Schedule:
    """`sizes` has the examples of each rank. A step is a range of batch numbers, which wrap around the rank's part."""

    sizes: tuple[int, ...]
    epochs: int
    batch_size: int
    local_steps: int | Literal["epoch"]
    balance: Balance | None
    warmup: int
    secure: bool = False

    @property
    def total_batches(self) -> int:
        return self.warmup + self.epochs * sum(map(self.batches_per_epoch, range(len(self.sizes))))

    def check(self) -> None:
        if not any(self.sizes):
            raise ValueError("the data has no examples")
        if self.warmup and not self.sizes[0]:
            raise ValueError(f"warmup={self.warmup} runs on rank 0, which has no examples")
        *_, second, most = sorted([0, *(len(list(self.steps(rank, 0))) for rank in range(len(self.sizes)))])
        if self.secure and second < most:
            raise ValueError(
                f"one worker has {most:,} steps an epoch and no other over {second:,}, but a secure round needs at "
                'least two workers; pass balance="scale", or local_steps="epoch"'
            )

    def batches_per_epoch(self, rank: int) -> int:
        if not (self.balance and self.sizes[rank]):
            return self._batches(self.sizes[rank])
        sites = [size for size in self.sizes if size]  # An empty part would make "min" train nothing.
        return self._batches({"min": min(sites), "max": max(sites)}.get(self.balance, sum(sites) // len(sites)))

    def warmup_steps(self, rank: int, averaging: bool) -> Iterator[range]:
        """The warm-up must match one process. With averaging it is one step, as a step resets the local optimiser."""
        batches = range(self.warmup if rank == 0 else 0)
        return _cut(batches, len(batches) if averaging else 1)

    def steps(self, rank: int, epoch: int) -> Iterator[range]:
        count = self.batches_per_epoch(rank)
        batches = range(epoch * count, (epoch + 1) * count)
        return _cut(batches, count if self.local_steps == "epoch" else self.local_steps)

    def rows(self, rank: int, batch: int) -> slice:
        if self.balance == "scale":
            count = min(self.batches_per_epoch(rank), size := self.sizes[rank])
            return slice(size * (batch % count) // count, size * (batch % count + 1) // count)
        start = batch % self._batches(self.sizes[rank]) * self.batch_size
        return slice(start, min(start + self.batch_size, self.sizes[rank]))

    def _batches(self, examples: int) -> int:
        return -(-examples // self.batch_size)


def _cut(batches: range, length: int) -> Iterator[range]:
    return (batches[start : start + length] for start in range(0, len(batches), max(length, 1)))
