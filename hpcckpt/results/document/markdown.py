"""A document as Markdown. Charts, plots and minor sections are left out."""

import re
import textwrap

from hpcckpt.results.document.blocks import Block, Code, Document, Facts, Paragraph, Table


def as_markdown(document: Document) -> str:
    parts = [f"# hpcckpt: {document.verdict}", *map(_escaped, document.lead)]
    for section in document.sections:
        blocks = list(filter(None, map(_block, section.blocks)))
        if blocks and not section.is_minor:
            parts += [section.heading and f"## {_escaped(section.heading)}", *blocks]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    match block:
        case Table(rows=rows):
            cells = [list(map(_escaped, row)) for row in rows]
            cells.insert(1, ["---"] * len(rows[0]))
            return "\n".join(f"| {' | '.join(row)} |" for row in cells)
        case Facts(items):
            return "\n".join(f"- **{_escaped(label)}**: {_escaped(fact)}" for label, fact in items)
        case Paragraph(words):
            return _escaped(words)
        case Code(lines):
            return textwrap.indent(lines, "    ")
    return ""


def _escaped(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", words)
