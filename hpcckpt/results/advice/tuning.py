"""Ranks the variants of a sweep, and spells the winner out for a script and for MaxText."""

import statistics

from hpcckpt.engines import ENGINES
from hpcckpt.engines.spec import EngineSpec
from hpcckpt.results.report import Placing, Result, Tuning

_FEWEST_FOR_A_SPREAD = 3


def rank(results: list[Result]) -> Tuning | None:
    """By the time of a save and a restore. A difference is real if the ranges do not overlap."""
    times = {
        r.name: [a + b for a, b in zip(r.write.seconds[::-1], r.read.seconds[::-1], strict=False)]
        for r in results
    }
    usable = [result for result in results if _spec(result).code_to_paste()]
    if not usable:
        return None
    ordered = sorted(usable, key=lambda result: statistics.median(times[result.name]))
    winner, best = ordered[0], times[ordered[0].name]
    has_spread = len(best) >= _FEWEST_FOR_A_SPREAD

    ranking, ties = [], []
    for result in ordered:
        own = times[result.name]
        remark = f"{statistics.median(own) / statistics.median(best):.2f} times as long"
        if result is winner:
            remark = "fastest"
        elif min(own) <= max(best) or not has_spread:
            remark = "no real difference" if has_spread else "too few checkpoints to tell"
            ties.append(result.name)
        ranking.append(Placing(result.name, statistics.median(own), min(own), max(own), remark))

    conclusion = f"The fastest is {winner.name}."
    if not has_spread:
        conclusion += f" Use --checkpoints {_FEWEST_FOR_A_SPREAD} or more to tell that from noise."
    elif usable[0].name in ties:
        conclusion += f" It shows no real difference from the first variant, {usable[0].name}."
    code = _spec(winner).code_to_paste() or ""
    return Tuning(ranking, winner.name, conclusion, code, _maxtext_settings(ordered))


def _spec(result: Result) -> EngineSpec:
    return ENGINES[result.engine](**result.options)


def _maxtext_settings(best_first: list[Result]) -> str:
    """Those of the best variant that MaxText can run."""
    winner = best_first[0]
    for result in best_first:
        settings = _spec(result).maxtext_settings()
        if settings and result is winner:
            return settings
        if settings:
            return f"# MaxText has no {winner.engine}; this is {result.name}.\n{settings}"
    return f"# MaxText has no setting for {winner.engine}."
