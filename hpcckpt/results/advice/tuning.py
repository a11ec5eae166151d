"""Ranks the variants of a sweep, and spells the winner out for Orbax and for MaxText."""

import math
import statistics

from hpcckpt.config.engines import ENGINES
from hpcckpt.config.settings import CONCURRENT_GB, KEYS
from hpcckpt.plan.orbax_options import context_settings, file_size
from hpcckpt.results.report import Rank, Result, Tuning

_FEWEST_FOR_A_SPREAD = 3
_UNLIMITED_GB = 10**6


def rank(results: list[Result]) -> Tuning | None:
    """By the time of a save and a restore. A difference is real if the ranges do not overlap."""
    times = {
        r.name: [a + b for a, b in zip(r.write.seconds[::-1], r.read.seconds[::-1], strict=False)]
        for r in results
    }
    usable = [result for result in results if ENGINES[result.engine].uses_jax]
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
        ranking.append(Rank(result.name, statistics.median(own), min(own), max(own), remark))

    conclusion = f"The fastest is {winner.name}."
    if not has_spread:
        conclusion += f" Use --checkpoints {_FEWEST_FOR_A_SPREAD} or more to tell that from noise."
    elif usable[0].name in ties:
        conclusion += f" It shows no real difference from the first variant, {usable[0].name}."
    stock = next((result for result in ordered if result.engine == "orbax"), None)
    return Tuning(ranking, winner.name, conclusion, orbax_code(winner), _maxtext(stock, winner))


def orbax_code(result: Result) -> str:
    """It expects `path`, `state` and `abstract_state`, and leaves `restored`."""
    if result.engine == "orbax-direct":
        replica_parallel = result.options["replica_parallel"]
        lines = [
            "from hpcckpt.direct import DirectCheckpointer",
            "",
            f"checkpointer = DirectCheckpointer({replica_parallel=})",
            "checkpointer.save(path, state)",
            "checkpointer.wait()",
            "restored = checkpointer.restore(path, abstract_state)",
        ]
        return "\n".join(lines)
    save = (
        "save_async(path, state).result()" if result.options["async_save"] else "save(path, state)"
    )
    lines = [
        "from orbax.checkpoint import v1 as ocp",
        "",
        "context = ocp.Context()",
        *(f"context.{name} = {value}" for name, value in context_settings(result.options).items()),
        "with context:",
        f"    ocp.{save}",
        "    restored = ocp.load(path, abstract_state)",
    ]
    return "\n".join(lines)


def _maxtext(stock: Result | None, winner: Result) -> str:
    if stock is None:
        return "# MaxText has no setting for orbax-direct."
    options = stock.options | {"target_file_size": file_size(stock.options)}
    lines = [] if stock is winner else [f"# MaxText has no orbax-direct; this is {stock.name}."]
    for name, value in options.items():
        if name == "bytes_in_flight":
            lines.append(f"{CONCURRENT_GB}={math.ceil(value / 10**9) or _UNLIMITED_GB}")
        elif name == "compression":
            lines += [] if value else ["# Compression was off, which MaxText has no setting for."]
        elif name in ("chunk_size", "replica_parallel"):
            needs = "  # Needs a MaxText that has its checkpoint benchmark flags."
            lines += [f"{KEYS[name].aliases[0]}={value}{needs}"] if value else []
        else:
            lines.append(f"{KEYS[name].aliases[0]}={value}")
    return "\n".join(lines)
