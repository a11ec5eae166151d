"""Ranks the variants of a sweep, and advises a change only where one is really better."""

import statistics
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.engines import ENGINES
from hpcckpt.engines.spec import EngineSpec
from hpcckpt.plan.plan import Plan
from hpcckpt.results import significance
from hpcckpt.results.advice import interval
from hpcckpt.results.report import Placing, Result, Tuning
from hpcckpt.results.significance import Difference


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


def rank(results: list[Result], plan: Plan, mtbf: float) -> Tuning | None:
    """None if a training script could use none of the variants."""
    entrants = [_entrant(result, plan, mtbf) for result in results]
    entrants = [each for each in entrants if each.spec.code_to_paste()]
    if not entrants:
        return None
    for_maxtext = [each for each in entrants if each.spec.maxtext_settings(plan.write)]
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
    maxtext = "# MaxText has no settings for any of these variants."
    if for_maxtext:
        stock = contest if for_maxtext == entrants else _contest(for_maxtext, comparisons)
        maxtext = _maxtext_settings(stock, contest, plan, comparisons)
    return Tuning(
        ranking=ranking,
        winner=contest.winner.name,
        conclusion=_conclusion(contest, comparisons),
        orbax_code=contest.winner.spec.code_to_paste() or "",
        maxtext_settings=maxtext,
        advises_change=contest.winner is not contest.base,
    )


def _entrant(result: Result, plan: Plan, mtbf: float) -> _Entrant:
    write, restores = result.write, result.read.seconds
    # Under --keep-last only the newest were read, and their median stands for the others.
    restores = [statistics.median(restores)] * (len(write.seconds) - len(restores)) + restores
    lost_shares = [
        interval.optimum(lost, commit, restore, mtbf).lost_share
        for lost, commit, restore in zip(
            write.training_lost_seconds, write.seconds, restores, strict=False
        )
    ]
    io_seconds = [save + restore for save, restore in zip(write.seconds, restores, strict=True)]
    return _Entrant(
        name=result.name,
        spec=ENGINES[result.engine](**result.options),
        is_users_own=result.name in plan.settings.engine,  # A change would show in its name.
        io_seconds=io_seconds[-len(result.read.seconds) :],
        lost_shares=lost_shares,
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


def _remark(entrant: _Entrant, contest: _Contest) -> str:
    if entrant is contest.base:
        return "your settings" if entrant.is_users_own else "the baseline"
    difference = contest.against_base[entrant.name]
    if _blocks(entrant, contest.base) and not difference.is_longer:
        return "not advised: it stops training for the whole save"
    if difference.is_shorter and not _is_better(difference):
        return "not advised: its stalled checkpoints outweigh its gain"
    if not difference.is_real:
        return difference.doubt
    return f"{difference.ratio:.2f} times {'the loss' if entrant.lost_shares else 'as long'}"


def _conclusion(contest: _Contest, comparisons: int) -> str:
    base, winner = contest.base, contest.winner
    yours = "your settings" if base.is_users_own else base.name
    others = [e for e in contest.ordered if e not in (base, winner) and not _blocks(e, base)]
    if winner is base:
        words = f"Keep {yours}: no variant is really better."
        for best in others[:1]:
            difference = contest.against_base[best.name]
            if difference.is_shorter:
                words += f" {best.name} would be, but for its stalls; a second run would tell."
            elif difference.ratio < 1 and not difference.is_same:
                words += f" Whether {best.name} is, this run {difference.cannot_tell()}."
        return words

    own, before = significance.typical(winner.costs), significance.typical(base.costs)
    gain = f"a save and a restore take {text.figure(own)} s, against {text.figure(before)} s"
    if winner.lost_shares:
        gain = f"it loses {text.percent(own)} of the training time, against {text.percent(before)}"
    words = f"Use {winner.name}: {gain} with {yours}."
    rivals = [
        each.name
        for each in others
        if _is_better(contest.against_base[each.name])
        and not significance.difference(each.costs, winner.costs, comparisons).is_longer
    ]
    return f"{words} It was not shown to beat {text.some(rivals)}." if rivals else words


def _maxtext_settings(stock: _Contest, overall: _Contest, plan: Plan, comparisons: int) -> str:
    """Those of the variant to use, among the ones that MaxText can run."""
    lines = stock.winner.spec.maxtext_settings(plan.write) or ""
    remarks = []
    if overall.winner.name not in stock.against_base:
        remarks.append(f"MaxText cannot run {overall.winner.name}.")
    if len(stock.ordered) > 1:
        if len(stock.ordered) < len(overall.ordered):
            remarks.append("Only the variants that MaxText has settings for count here.")
        remarks.append(_conclusion(stock, comparisons))
    elif remarks:
        remarks.append(f"These are the settings of {stock.winner.name}.")
    return "".join(f"# {remark}\n" for remark in remarks) + lines
