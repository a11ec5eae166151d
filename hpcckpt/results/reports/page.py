"""Reports as HTML files that need no network."""

import jinja2

from hpcckpt import data_folder, text
from hpcckpt.config.settings import KEYS, flag, typed_form
from hpcckpt.results.report import Report
from hpcckpt.results.reports import facts, plots, tables
from hpcckpt.results.reports.drawing import as_svg


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(name)


def as_html(report: Report) -> str:
    settings = {k: typed_form(k, v) for k, v in report.settings.items() if k in KEYS and v != ""}
    typed = set(report.command.split())  # It names exactly those that were chosen.
    chosen = {k: v for k, v in settings.items() if typed & {flag(k), flag(f"no_{k}")}}
    return template("report.html.j2").render(
        report=report,
        facts=facts,
        tables=tables,
        text=text,
        figures={caption: as_svg(figure) for caption, figure in plots.figures(report).items()},
        chosen_settings=chosen,
        other_settings={k: v for k, v in settings.items() if k not in chosen},
    )
