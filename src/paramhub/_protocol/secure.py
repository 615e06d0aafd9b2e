"""What the workers and the coordinator both know of a secure round: who takes part, and how values become integers."""

from collections.abc import Collection
from typing import Annotated

from msgspec import Meta, Struct

from paramhub._core.spec import Count, Name

Key = Annotated[bytes, Meta(min_length=32, max_length=32)]
Stream = tuple[Key, bool]  # the seed of a mask, and whether it is added or subtracted
_STEPS = 2**30  # from zero to the greatest sum, which so fits an int32 with any rounding
_MOST_ERROR = 2**-21  # of a tensor's range; float32 may round the result a little further


class Advert(Struct, frozen=True, array_like=True):
    """A worker's step as the others see it. Each tensor comes with its range, and whether its pushes are summed."""

    weight: Annotated[float, Meta(gt=0, le=1e308)]
    tensors: dict[Name, tuple[Annotated[float, Meta(ge=1e-30, le=1e30)], bool]]
    sealing_key: Key
    masking_key: Key


class Cohort(Struct, frozen=True, array_like=True):
    """The workers of one attempt at a secure round, by rank."""

    attempt: Count
    adverts: dict[Count, Advert]

    @property
    def threshold(self) -> int:
        """A majority. So the shares of a worker's two secrets, of which each holder gives one, never both suffice."""
        return len(self.adverts) // 2 + 1

    @property
    def names(self) -> list[str]:
        """A tensor's place in this list chooses its part of each mask."""
        return sorted({name for advert in self.adverts.values() for name in advert.tensors})

    def pushers(self, name: str, among: Collection[int]) -> list[int]:
        return [rank for rank in sorted(among) if name in self.adverts[rank].tensors]

    def scales(self, name: str) -> tuple[dict[int, float], float, bool]:
        """Returns each pusher's share in the sum, the value of one integer step, and whether the result is that sum."""
        adverts = {rank: self.adverts[rank] for rank in self.pushers(name, self.adverts)}
        range, sums = max(advert.tensors[name] for advert in adverts.values())
        heaviest = max(advert.weight for advert in adverts.values())
        shares = {rank: 1.0 if sums else advert.weight / heaviest for rank, advert in adverts.items()}
        return shares, range * sum(shares.values()) / _STEPS, sums

    def may_unmask(self, included: Collection[int]) -> bool:
        """Whether the sum over these ranks hides each one's push, and has the promised precision."""
        for name in self.names:
            shares, _, sums = self.scales(name)
            if pushers := self.pushers(name, included):
                error = len(pushers) / 2 * sum(shares.values()) / _STEPS
                if len(pushers) < 2 or not (sums or error <= _MOST_ERROR * sum(shares[rank] for rank in pushers)):
                    return False
        return len(included) >= self.threshold


class Unmasking(Struct, frozen=True, array_like=True):
    """Turns the sum of a tensor's masked pushes into their mean or sum: apply the `streams`, and multiply by `unit`."""

    name: Name
    number: Count
    streams: list[Stream]
    unit: float
