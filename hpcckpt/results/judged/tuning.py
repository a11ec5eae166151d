"""Ranks the variants of a sweep, and advises a change only where one is really better."""

import statistics
from collections.abc import Sequence, Set
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.results.judged import interval, maxtext_advice, significance
from hpcckpt.results.judged.cures import too_noisy
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import Variant


class RankedVariant(msgspec.Struct, frozen=True):
    name: str
    seconds: float  # The median time of a save and a restore. The next two are its range.
    fastest: float
    slowest: float
    remark: str  # How it compares with the user's own settings.
    lost_share: float | None  # The share of the training time lost, at its best interval.


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    ranking: list[RankedVariant]
    winner: str  # The user's own settings, unless a variant is really better.
    conclusion: str
    advises_change: bool
    # These set up Orbax's saves. They are empty for other engines, and if no save was measured.
    orbax_code: str = ""
    maxtext_settings: str = ""
    maxtext_command: str | None = None  # If the run was given as MaxText's command line.


class _Candidate(NamedTuple):
    variant: Variant
    name: str
    is_users_own: bool
    has_unproven_read: bool
    io_seconds: list[float]  # Of a save and a restore, for each checkpoint.
    lost_shares: list[float]  # Empty if no training loop ran.

    @property
    def costs(self) -> list[float]:
        return self.lost_shares or self.io_seconds


class _Ranking:
    """Some candidates, each tested against the base: the user's own settings, if they ran."""

    def __init__(self, candidates: list[_Candidate], comparisons: int, asked: Asked) -> None:
        self.comparisons, self.asked = comparisons, asked
        self.base = next((each for each in candidates if each.is_users_own), candidates[0])
        self.ordered = sorted(candidates, key=lambda each: significance.typical(each.costs))
        rows = [each.costs for each in self.ordered]
        found = significance.differences(rows, self.base.costs, comparisons)
        self.against_base = {each.name: one for each, one in zip(self.ordered, found, strict=True)}
        better = (each for each in self.ordered if self._is_better(each) and not self._blocks(each))
        self.winner = next(better, self.base)

    def _is_better(self, candidate: _Candidate) -> bool:
        """The test leaves out stalled checkpoints, but training would have to sit through them."""
        difference = self.against_base[candidate.name]
        return difference.is_shorter and difference.mean_ratio < 1

    def _blocks(self, candidate: _Candidate) -> bool:
        """Whether it gives up background saves. It could win only because the loop shares cores."""
        was_async = self.base.variant.spec.saves_in_background
        return was_async and not candidate.variant.spec.saves_in_background

    def remark(self, candidate: _Candidate) -> str:
        if candidate is self.base:
            return "your settings" if candidate.is_users_own else "the baseline"
        difference = self.against_base[candidate.name]
        if self._blocks(candidate) and not difference.is_longer:
            return "not advised: it stops training for the whole save"
        if difference.is_shorter and not self._is_better(candidate):
            return "not advised: its stalled checkpoints outweigh its gain"
        if not difference.is_real:
            return difference.remark()
        return f"{difference.ratio:.2f} times {'the loss' if candidate.lost_shares else 'as long'}"

    def conclusion(self) -> str:
        base, winner = self.base, self.winner
        yours = "your settings" if base.is_users_own else base.name
        others = [e for e in self.ordered if not (e is base or e is winner or self._blocks(e))]
        if winner is base:
            doubt = self._doubt(others[0]) if others else ""
            return f"Keep {yours}: no variant is really better. {doubt}".strip()

        own, before = significance.typical(winner.costs), significance.typical(base.costs)
        timed = "a save and a restore take" if winner.variant.write.seconds else "a restore takes"
        gain = f"{timed} {text.figure(own)} s, against {text.figure(before)} s"
        if winner.lost_shares:
            gain = f"it loses {text.percent(own)} of the training time, against "
            gain += text.percent(before)
        words = f"Use {winner.name}: {gain} with {yours}."
        close = [
            each.name
            for each in filter(self._is_better, others)
            if not significance.difference(each.costs, winner.costs, self.comparisons).is_longer
        ]
        if close:
            words += f" It was not shown to beat {text.some(close)}."
        if winner.has_unproven_read:
            words += " Its read is unproven, so some of that gain may come from a cache."
        return words

    def _doubt(self, best: _Candidate) -> str:
        """What would settle whether the best of the other variants is better after all."""
        difference = self.against_base[best.name]
        if difference.is_shorter:
            return f"{best.name} would be, but for its stalls. A second run would tell."
        if difference.ratio < 1 and not difference.is_same:
            return str(too_noisy(f"tell whether {best.name} is", difference.needed(), self.asked))
        return ""


def rank(variants: Sequence[Variant], asked: Asked, unproven: Set[str] = frozenset()) -> Tuning:
    """Ranks the variants that training could use, or all if there are none.

    `unproven` names those whose read is unproven.
    """
    usable = [each for each in variants if each.spec.code_to_paste()] or variants
    candidates = [_candidate(each, asked, each.name in unproven) for each in usable]
    # There is a test of each of the others against the base, and one more for the winner.
    ranking = _Ranking(candidates, len(candidates), asked)
    rows = [
        RankedVariant(
            name=each.name,
            seconds=statistics.median(each.io_seconds),
            fastest=min(each.io_seconds),
            slowest=max(each.io_seconds),
            remark=ranking.remark(each),
            lost_share=significance.typical(each.lost_shares) if each.lost_shares else None,
        )
        for each in ranking.ordered
    ]
    winner = ranking.winner.variant
    code = winner.spec.code_to_paste() if winner.write.seconds else None
    settings, command = _for_maxtext(candidates, ranking, asked) if code else ("", None)
    return Tuning(
        ranking=rows,
        winner=winner.name,
        conclusion=ranking.conclusion(),
        advises_change=ranking.winner is not ranking.base,
        orbax_code=code or "",
        maxtext_settings=settings,
        maxtext_command=command,
    )


def _candidate(variant: Variant, asked: Asked, has_unproven_read: bool) -> _Candidate:
    saves, read, mtbf = variant.write.seconds, variant.read.seconds, interval.mtbfs(asked)[0]
    # Under --keep-last only the newest were read, and their median stands for the others.
    restores = [statistics.median(read)] * (len(saves) - len(read)) + list(read)
    losses = variant.training.seconds if variant.training else []
    return _Candidate(
        variant=variant,
        name=variant.name,
        is_users_own=variant.name in asked.settings.engine,  # A change would show in its name.
        has_unproven_read=has_unproven_read,
        io_seconds=list(map(sum, zip_longest(saves, restores, fillvalue=0)))[-len(read) :],
        lost_shares=[
            interval.optimum(lost, commit, restore, mtbf).lost_share
            for lost, commit, restore in zip(losses, saves, restores, strict=False)
        ],
    )


def _for_maxtext(
    candidates: list[_Candidate], overall: _Ranking, asked: Asked
) -> tuple[str, str | None]:
    """MaxText's settings and command line, for the best of the variants that it can run."""
    able = [each for each in candidates if maxtext_advice.keys_for(each.variant.spec, asked)]
    if not able:
        return "# MaxText has no settings for any of these variants.", None
    are_all_able = len(able) == len(candidates)
    ranking = overall if are_all_able else _Ranking(able, overall.comparisons, asked)
    winner, remarks = ranking.winner.variant, []
    if overall.winner.name not in ranking.against_base:
        remarks.append(f"MaxText cannot run {overall.winner.name}.")
    if len(able) > 1:
        if not are_all_able:
            remarks.append("Only the variants that MaxText has settings for count here.")
        remarks.append(ranking.conclusion())
    elif remarks:
        remarks.append(f"These are the settings of {winner.name}.")
    comments = "".join(f"# {remark}\n" for remark in remarks)
    settings = comments + maxtext_advice.settings(winner.spec, asked)
    return settings, maxtext_advice.command(winner, asked)
