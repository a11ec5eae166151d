"""A document as text for a terminal of 100 columns. Charts and plots are left out."""

import itertools
import textwrap

from hpcckpt import text
from hpcckpt.results.document.blocks import Block, Code, Document, Facts, Paragraph, Rows, Table

_NARROWEST_SENTENCES = 24


def as_text(document: Document) -> str:
    parts = [text.wrapped(f"{document.verdict}: {document.lead[0]}", "  ")]
    for section in document.sections:
        if not section.on_page_only:
            parts.append("\n".join(filter(None, map(_block, section.blocks))))
    return "\n\n".join(filter(None, parts))


def _block(block: Block) -> str:
    match block:
        case Table(rows=rows, brief=brief):
            return _table(brief if _excess(_widths(rows)) > 0 else rows)
        case Facts(items):
            width = max(len(label) for label, _ in items) + 2
            return "\n".join(text.wrapped(f"{k:<{width}}{v}", " " * width) for k, v in items)
        case Paragraph(words):
            return text.wrapped(words, "  ")
        case Code(lines):
            return lines
    return ""


def _excess(widths: list[int]) -> int:
    """By how much a table with these columns is wider than the terminal."""
    return sum(widths) + 2 * (len(widths) - 1) - text.COLUMNS


def _widths(rows: Rows) -> list[int]:
    """The last column may hold sentences, so it is the first to be narrowed."""
    *others, last = widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [*others, min(last, max(last - _excess(widths), _NARROWEST_SENTENCES))]


def _table(rows: Rows) -> str:
    """Wraps the widest columns until it fits: between words, and only if need be within them."""
    widths, columns = _widths(rows), zip(*rows, strict=True)
    longest_words = [max(map(len, " ".join(column).split()), default=1) for column in columns]
    for narrowest in (longest_words, [1] * len(widths)):
        while _excess(widths) > 0 and (
            wide := [i for i, n in enumerate(narrowest) if widths[i] > n]
        ):
            widths[max(wide, key=widths.__getitem__)] -= 1
    wrapped = (itertools.zip_longest(*map(_lines, row, widths), fillvalue="") for row in rows)
    return text.table(list(itertools.chain(*wrapped)))


def _lines(cell: str, width: int) -> list[str]:
    return [cell] if len(cell) <= width else textwrap.wrap(cell, width, break_on_hyphens=False)
