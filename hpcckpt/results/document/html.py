"""A document as one HTML file that needs no network."""

import functools
import io

import jinja2

from hpcckpt import data_folder
from hpcckpt.results.document import charts
from hpcckpt.results.document.blocks import Document, Plot


def as_html(document: Document) -> str:
    return _template().render(document=document, as_svg=as_svg, charts=charts, type=type)


def as_svg(plot: Plot) -> str:
    """The plot as an element of a page."""
    out, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    plot.draw().savefig(out, format="svg", metadata=no_metadata)
    return out.getvalue()[out.getvalue().index("<svg") :]


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html.j2")
