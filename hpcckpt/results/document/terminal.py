"""A document as text for a terminal of 100 columns. Figures are left out."""

from hpcckpt import text
from hpcckpt.results.document.blocks import Block, Code, Document, Facts, Paragraph, Rows, Table

_NARROWEST_WRAPPED = 24


def as_text(document: Document) -> str:
    parts = [text.wrapped(f"{document.verdict}: {document.lead[0]}", "  ")]
    for section in document.sections:
        if not section.on_page_only:
            parts.append("\n".join(filter(None, map(_block, section.blocks))))
    return "\n\n".join(filter(None, parts))


def _block(block: Block) -> str:
    match block:
        case Table(rows, brief):
            whole = _table(rows)
            return (
                _table(brief)
                if brief and max(map(len, whole.split("\n"))) > text.COLUMNS
                else whole
            )
        case Facts(items):
            width = max(len(label) for label, _ in items) + 2
            return "\n".join(text.wrapped(f"{k:<{width}}{v}", " " * width) for k, v in items)
        case Paragraph(words):
            return text.wrapped(words, "  ")
        case Code(lines):
            return lines
    return ""


def _table(rows: Rows) -> str:
    """The last column may hold sentences, so it wraps where there is room for that."""
    starts = text.table([[*row[:-1], "|"] for row in rows]).split("\n")
    indent = " " * (len(starts[0]) - 1)
    if text.COLUMNS - len(indent) < _NARROWEST_WRAPPED or len(starts) != len(rows):
        return text.table(rows)
    lines = (start[:-1] + row[-1] for start, row in zip(starts, rows, strict=True))
    return "\n".join(text.wrapped(line, indent) for line in lines)
