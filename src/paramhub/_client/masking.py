"""A worker's side of a secure round. The rounds named here are those of figure 4 in Bonawitz et al."""

from collections.abc import Callable, Sequence

import numpy as np

from paramhub._core import sharing
from paramhub._core.sharing import SHARE_BYTES
from paramhub._core.spec import TensorSpec
from paramhub._protocol import control
from paramhub._protocol.secure import Advert, Cohort
from paramhub._store import masks
from paramhub._store.arrays import Floats


class Masker:
    """Masks one step. All its keys and seeds are new, and it ends with that step."""

    _cohort: Cohort
    _held: dict[int, bytes]  # by rank: this worker's shares of that one's own seed and masking key

    def __init__(
        self,
        rank: int,
        weight: float,
        specs: Sequence[TensorSpec],
        call: Callable[[control.WorkerCommand], control.Reached],
    ) -> None:
        self._rank = rank
        tensors = {spec.name: (spec.secure_range or 0, spec.reduce == "sum") for spec in specs}
        while not self._agree(weight, tensors, call):
            pass  # Too many workers have left, before anything was masked.

    @property
    def attempt(self) -> int:
        return self._cohort.attempt

    def mask(self, name: str, values: Floats, out: np.ndarray) -> None:
        """Round 2. The masks of two workers cancel in their sum. Each worker's own mask covers it if it comes late."""
        cohort, rank = self._cohort, self._rank
        shares, unit, _ = cohort.scales(name)
        pairs = [(self._pair_seeds[other], rank > other) for other in cohort.pushers(name, self._pair_seeds)]
        masks.mask(values, shares[rank] / unit, [(self._own_seed, True), *pairs], self._numbers[name], out)

    def reveal(self, included: list[int]) -> control.Reveal:
        """Round 4. Of each worker it gives a share of one secret: the own seed if that is in the sum, else the key."""
        held, self._held = self._held, {}
        if not ({self._rank} <= set(included) <= held.keys() and self._cohort.may_unmask(set(included))):
            return control.Reveal({})
        halves = {True: slice(SHARE_BYTES), False: slice(SHARE_BYTES, None)}
        return control.Reveal({owner: shares[halves[owner in included]] for owner, shares in held.items()})

    def _agree(
        self,
        weight: float,
        tensors: dict[str, tuple[float, bool]],
        call: Callable[[control.WorkerCommand], control.Reached],
    ) -> bool:
        """Rounds 0 and 1: the workers advertise their keys, and deal out shares of their secrets."""
        rank, (sealing, masking, self._own_seed) = self._rank, (sharing.new_secret() for _ in range(3))
        advert = Advert(weight, tensors, sharing.public_key(sealing), sharing.public_key(masking))
        cohort = call(control.Advertise(advert)).cohort
        assert cohort
        keys = {key for each in cohort.adverts.values() for key in (each.sealing_key, each.masking_key)}
        if cohort.adverts.get(rank) != advert or not 4 <= len(keys) == 2 * len(cohort.adverts):
            raise ValueError(
                "the workers of this secure round do not all have keys of their own; the step is discarded"
            )
        others = {other: each for other, each in cohort.adverts.items() if other != rank}
        seals = sharing.agree(sealing, {other: each.sealing_key for other, each in others.items()})
        of_seed, of_key = (sharing.split(each, cohort.adverts, cohort.threshold) for each in (self._own_seed, masking))
        sealed = {other: sharing.seal(seals[other], rank, of_seed[other] + of_key[other]) for other in others}
        if len(received := call(control.Deal(cohort.attempt, sealed)).shares) + 1 < cohort.threshold:
            return False
        self._held = {other: sharing.unseal(seals[other], other, each) for other, each in received.items()}
        self._held[rank] = of_seed[rank] + of_key[rank]
        self._pair_seeds = sharing.agree(masking, {other: others[other].masking_key for other in received})
        self._cohort, self._numbers = cohort, {name: number for number, name in enumerate(cohort.names)}
        return True
