"""A document as one HTML file that needs no network."""

import functools

import jinja2

from hpcckpt import data_folder
from hpcckpt.results.document import geometry
from hpcckpt.results.document.blocks import Document, Figure


def as_html(document: Document) -> str:
    return _template().render(
        document=document,
        as_svg=as_svg,
        kind_of=lambda block: type(block).__name__,
        geometry=geometry,
    )


def as_svg(figure: Figure) -> str:
    from hpcckpt.results.document import drawing  # Most pages need no Matplotlib.

    return drawing.as_svg(figure.draw())


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html.j2")
