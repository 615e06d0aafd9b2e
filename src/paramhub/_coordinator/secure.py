"""The coordinator's side of a secure round. It passes keys and sealed shares on, and works out which masks remain.

The phases are the rounds 0, 1, 2 and 4 of Bonawitz et al. A worker's commit is its message of round 2, so the steps in
the sum are exactly those that count.
"""

from collections.abc import Callable

from msgspec import structs

from paramhub._coordinator.ranks import CommittedStep, Rank, RunState
from paramhub._coordinator.rounds import Outcome, Rounds
from paramhub._coordinator.shared import Shared
from paramhub._core.errors import Failure
from paramhub._protocol import control
from paramhub._protocol.secure import Advert, Cohort, Unmasking


class SecureRounds:
    def __init__(
        self,
        run: RunState,
        shared: Shared,
        rounds: Rounds[CommittedStep],
        answer: Callable[[Rank, control.Answer], None],
    ) -> None:
        self._state, self._run, self._rounds, self._answer = run.secure, run, rounds, answer
        self._log, self._members = shared.log, shared.members

    @property
    def is_revealing(self) -> bool:
        return self._state.phase == "revealing"

    def advertise(self, rank: int, advert: Advert) -> Outcome[CommittedStep]:
        """A rank that comes too late for a cohort waits outside the rounds for the next."""
        self.leave(rank)
        self._state.waiting[rank] = advert
        return Outcome() if self._state.phase == "advertising" else self._rounds.suspend(rank)

    def deal(self, rank: Rank, deal: control.Deal) -> None:
        state, cohort = self._state, self._state.cohort
        in_turn = state.phase == "dealing" and rank.number in state.present
        if cohort and in_turn and (deal.attempt, {rank.number, *deal.shares}) == (cohort.attempt, set(cohort.adverts)):
            state.shares[rank.number] = deal.shares
        else:
            state.present.discard(rank.number)
            self._answer(rank, self._log.reached())

    def reveal(self, rank: Rank, call: control.CallId, reveal: control.Reveal) -> None:
        was_asked = self.is_revealing and rank.number in self._state.present and not rank.revealing
        if not (was_asked or self._run.halted):
            raise ValueError("no shares were asked of this worker")
        rank.revealing, self._state.shares[rank.number] = call, reveal.shares

    def leave(self, rank: int) -> None:
        self._state.waiting.pop(rank, None)
        self._state.present.discard(rank)

    def advance(self) -> None:
        """Ends the phases before the commits, once they wait for nobody. Call it while no closed round waits."""
        state, ranks = self._state, self._run.ranks
        if state.phase == "dealing" and all(ranks[rank].waiting for rank in state.present):
            self._pass_shares_on()
        if state.phase == "masking" and state.present.isdisjoint(self._rounds.active):
            self.end_attempt()
        if state.phase != "advertising" or not state.waiting or self._rounds.lacks_workers:
            return
        is_restarting = self._run.restarts is not None and any(rank.phase in ("gone", "expected") for rank in ranks)
        has_all = all(rank in state.waiting or ranks[rank].unsettled for rank in self._rounds.active)
        if has_all and not (is_restarting and len(state.waiting) < 2):
            self._form_cohort()

    def is_ready(self, outcome: Outcome[CommittedStep]) -> bool:
        """Whether the outcome's first round may be applied. Steps that cannot be unmasked are dropped from it."""
        state = self._state
        while (cohort := state.cohort) and outcome.rounds and state.unmasking is None:
            steps, unmasking = outcome.rounds[0], list[Unmasking]()
            masked = [step for step in steps if step.commit.attempt == cohort.attempt]
            if state.phase == "masking":
                self._ask_for_shares(cohort, masked)
            if self.is_revealing:
                if not state.present <= state.shares.keys():
                    return False
                unmasking = self._unmasking(cohort, [step.rank for step in masked])
                self.end_attempt()
            dropped = [step for step in steps if step.commit.attempt and not (unmasking and step in masked)]
            outcome.dropped += dropped
            outcome.released = [step for step in outcome.released if step not in dropped]
            if kept := [step for step in steps if step not in dropped]:
                outcome.rounds[0], state.unmasking = kept, unmasking
            else:
                del outcome.rounds[0]
        return True

    def end_attempt(self) -> None:
        state = self._state
        state.phase, state.present, state.dealers, state.shares = "advertising", set(), [], {}
        for rank in sorted(state.waiting):
            self._rounds.enter(rank)

    def _form_cohort(self) -> None:
        state = self._state
        cohort, state.waiting = Cohort(state.cohort.attempt + 1 if state.cohort else 1, state.waiting), {}
        while lonely := [(name, its) for name in cohort.names if len(its := cohort.pushers(name, cohort.adverts)) < 2]:
            (name, (rank,)), *_ = lonely
            text = (
                f"a secure round needs at least two workers that push {name!r}, or its sum would be one worker's push. "
                "The step is discarded; give all workers the same number of steps"
            )
            self._answer(self._run.ranks[rank], Failure.of(ValueError(text)))
            del cohort.adverts[rank]
        if cohort.adverts:
            state.phase, state.cohort, state.present = "dealing", cohort, set(cohort.adverts)
        for rank in sorted(cohort.adverts):
            self._answer(self._run.ranks[rank], structs.replace(self._log.reached(), cohort=cohort))

    def _pass_shares_on(self) -> None:
        """With too few dealers, each of them starts again."""
        state, sealed = self._state, self._state.shares
        state.present, state.shares, state.phase = state.present & sealed.keys(), {}, "masking"
        state.dealers = dealers = sorted(state.present)
        for rank in dealers:
            shares = {other: sealed[other][rank] for other in dealers if other != rank}
            self._answer(self._run.ranks[rank], structs.replace(self._log.reached(), shares=shares))
        if state.cohort and len(dealers) < state.cohort.threshold:
            self.end_attempt()

    def _ask_for_shares(self, cohort: Cohort, masked: list[CommittedStep]) -> None:
        """This answers the commits. Their ranks go on waiting, now in their calls of `Reveal`."""
        state, included = self._state, [step.rank for step in masked]
        asked = [
            step for step in masked if step.rank in state.present and self._run.ranks[step.rank].waiting == step.call
        ]
        if len(asked) < cohort.threshold or not set(included) <= set(state.dealers) or not cohort.may_unmask(included):
            self.end_attempt()
            return
        state.phase, state.present = "revealing", {step.rank for step in asked}
        for step in asked:
            self._members.answer(step.call, structs.replace(self._log.reached(), included=included))

    def _unmasking(self, cohort: Cohort, included: list[int]) -> list[Unmasking]:
        """Returns nothing unless enough ranks have given their shares."""
        from paramhub._core import sharing

        dealers = self._state.dealers
        holders = [(rank, its) for rank, its in sorted(self._state.shares.items()) if sorted(its) == dealers]
        if len(holders) < cohort.threshold:
            return []
        absent, keys = sorted({*dealers} - {*included}), {rank: cohort.adverts[rank].masking_key for rank in included}
        try:
            secrets = sharing.recover(dict(holders[: cohort.threshold]))
            pair_seeds = {rank: sharing.agree(secrets[rank], keys) for rank in absent}
        except (OverflowError, ValueError):
            return []
        found = []
        for number, name in enumerate(cohort.names):
            if pushers := cohort.pushers(name, included):
                shares, unit, sums = cohort.scales(name)
                streams = [(secrets[rank], False) for rank in pushers]
                streams += [(pair_seeds[a][b], b < a) for a in cohort.pushers(name, absent) for b in pushers]
                found.append(
                    Unmasking(name, number, streams, unit if sums else unit / sum(shares[rank] for rank in pushers))
                )
        return found
