"""Ranks the variants of a sweep, and advises a change only where one is really better."""

import statistics
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from hpcckpt.engines.spec import EngineSpec
from hpcckpt.results.judged import interval, maxtext_advice, significance
from hpcckpt.results.judged.run import Placing, Tuning
from hpcckpt.results.judged.significance import Difference
from hpcckpt.results.judged.statements import Statement, too_noisy
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import Variant


class _Entrant(NamedTuple):
    name: str
    spec: EngineSpec
    is_users_own: bool
    io_seconds: list[float]  # Of a save and a restore, for each checkpoint.
    lost_shares: list[float]  # Empty if no training loop ran.

    @property
    def costs(self) -> list[float]:
        return self.lost_shares or self.io_seconds


class _Contest(NamedTuple):
    """Some variants, each held against the user's own."""

    base: _Entrant
    ordered: list[_Entrant]  # Best first.
    against_base: dict[str, Difference]
    winner: _Entrant


def rank(variants: Sequence[Variant], asked: Asked) -> Tuning | None:
    """None if a training script could use none of the variants."""
    entrants = [_entrant(variant, asked) for variant in variants]
    entrants = [each for each in entrants if each.spec.code_to_paste()]
    if not entrants:
        return None
    for_maxtext = [each for each in entrants if maxtext_advice.keys_for(each.spec, asked)]
    comparisons = len(entrants)  # One less against the user's own, and one for the winner.
    contest = _contest(entrants, comparisons)
    ranking = [
        Placing(
            name=each.name,
            seconds=statistics.median(each.io_seconds),
            fastest=min(each.io_seconds),
            slowest=max(each.io_seconds),
            remark=_remark(each, contest),
            lost_share=significance.typical(each.lost_shares) if each.lost_shares else None,
        )
        for each in contest.ordered
    ]
    maxtext = Statement("# MaxText has no settings for any of these variants.")
    command = None
    if for_maxtext:
        stock = contest if for_maxtext == entrants else _contest(for_maxtext, comparisons)
        maxtext = _maxtext_settings(stock, contest, asked, comparisons)
        chosen = next(variant for variant in variants if variant.name == stock.winner.name)
        command = maxtext_advice.command(chosen, asked)
    return Tuning(
        ranking=ranking,
        winner=contest.winner.name,
        conclusion=_conclusion(contest, asked, comparisons),
        orbax_code=contest.winner.spec.code_to_paste() or "",
        maxtext_settings=maxtext,
        advises_change=contest.winner is not contest.base,
        maxtext_command=command,
    )


def _entrant(variant: Variant, asked: Asked) -> _Entrant:
    saves, read, mtbf = variant.write.seconds, variant.read.seconds, interval.mtbfs(asked)[0]
    # Under --keep-last only the newest were read, and their median stands for the others.
    restores = [statistics.median(read)] * (len(saves) - len(read)) + list(read)
    losses = variant.training.seconds if variant.training else []
    return _Entrant(
        name=variant.name,
        spec=variant.spec,
        is_users_own=variant.name in asked.settings.engine,  # A change would show in its name.
        io_seconds=list(map(sum, zip_longest(saves, restores, fillvalue=0)))[-len(read) :],
        lost_shares=[
            interval.optimum(lost, commit, restore, mtbf).lost_share
            for lost, commit, restore in zip(losses, saves, restores, strict=False)
        ],
    )


def _contest(entrants: list[_Entrant], comparisons: int) -> _Contest:
    base = next((each for each in entrants if each.is_users_own), entrants[0])
    ordered = sorted(entrants, key=lambda each: significance.typical(each.costs))
    found = significance.differences([each.costs for each in ordered], base.costs, comparisons)
    against_base = {each.name: one for each, one in zip(ordered, found, strict=True)}
    better = (e for e in ordered if _is_better(against_base[e.name]) and not _blocks(e, base))
    return _Contest(base, ordered, against_base, next(better, base))


def _is_better(difference: Difference) -> bool:
    """The test leaves out stalled checkpoints, but training would have to sit through them."""
    return difference.is_shorter and difference.mean_ratio < 1


def _blocks(entrant: _Entrant, base: _Entrant) -> bool:
    """Never advised: where the loop shares cores with a background save, it would seem to win."""
    return base.spec.saves_in_background and not entrant.spec.saves_in_background


def _remark(entrant: _Entrant, contest: _Contest) -> Statement:
    if entrant is contest.base:
        return Statement("your settings" if entrant.is_users_own else "the baseline")
    difference = contest.against_base[entrant.name]
    if _blocks(entrant, contest.base) and not difference.is_longer:
        return Statement("not advised: it stops training for the whole save")
    if difference.is_shorter and not _is_better(difference):
        return Statement("not advised: its stalled checkpoints outweigh its gain")
    if not difference.is_real:
        return difference.doubt()
    words = "{ratio:.2f} times " + ("the loss" if entrant.lost_shares else "as long")
    return Statement(words, ratio=difference.ratio)


def _conclusion(contest: _Contest, asked: Asked, comparisons: int) -> Statement:
    base, winner = contest.base, contest.winner
    yours = "your settings" if base.is_users_own else base.name
    others = [e for e in contest.ordered if e not in (base, winner) and not _blocks(e, base)]
    if winner is base:
        doubt = _doubt(others[0], contest, asked) if others else ""
        return Statement(
            "Keep {yours}: no variant is really better. {doubt}", yours=yours, doubt=doubt
        )

    timed = "a restore takes" if asked.settings.restore_from else "a save and a restore take"
    words = "Use {winner}: " + timed + " {own:figure} s, against {before:figure} s"
    if winner.lost_shares:
        words = (
            "Use {winner}: it loses {own:percent} of the training time, against {before:percent}"
        )
    rivals = [
        each.name
        for each in others
        if _is_better(contest.against_base[each.name])
        and not significance.difference(each.costs, winner.costs, comparisons).is_longer
    ]
    words += " with {yours}." + (" It was not shown to beat {rivals:some}." if rivals else "")
    own, before = significance.typical(winner.costs), significance.typical(base.costs)
    return Statement(words, winner=winner.name, own=own, before=before, yours=yours, rivals=rivals)


def _doubt(best: _Entrant, contest: _Contest, asked: Asked) -> Statement:
    """About the best of the variants that were not shown to be better."""
    difference = contest.against_base[best.name]
    if difference.is_shorter:
        return Statement(
            "{best} would be, but for its stalls. A second run would tell.", best=best.name
        )
    if difference.ratio < 1 and not difference.is_same:
        return too_noisy("tell whether {best} is", difference.needed(), asked, best=best.name)
    return Statement("")


def _maxtext_settings(
    stock: _Contest, overall: _Contest, asked: Asked, comparisons: int
) -> Statement:
    """Those of the variant to use, among the ones that MaxText can run."""
    remarks = []
    if overall.winner.name not in stock.against_base:
        remarks.append("MaxText cannot run {best}.")
    if len(stock.ordered) > 1:
        if len(stock.ordered) < len(overall.ordered):
            remarks.append("Only the variants that MaxText has settings for count here.")
        remarks.append("{conclusion}")
    elif remarks:
        remarks.append("These are the settings of {chosen}.")
    return Statement(
        "".join(f"# {remark}\n" for remark in remarks) + "{lines}",
        best=overall.winner.name,
        chosen=stock.winner.name,
        conclusion=_conclusion(stock, asked, comparisons),
        lines=maxtext_advice.settings(stock.winner.spec, asked),
    )
