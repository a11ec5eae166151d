"""The colours of every figure of every page."""

from hpcckpt.engines import ENGINES

DARK, GREY, PALE, RED = "#39424c", "#b4bac2", "#dde1e6", "#c23b32"
_OF_ENGINES = ("#2563a8", "#e0902b", "#22824a", "#8a56ac", "#17a2b8", "#8c564b")
_OF_THE_CEILING = "#59636e"


def colour_of(engine: str) -> str:
    others = [name for name, spec in ENGINES.items() if not spec.is_ceiling]
    if engine in ENGINES and engine not in others:
        return _OF_THE_CEILING
    index = others.index(engine) if engine in others else len(others)
    return _OF_ENGINES[index % len(_OF_ENGINES)]
