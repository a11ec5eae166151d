"""The report as one HTML file that needs no network."""

import jinja2

from hpcckpt import data_folder, text
from hpcckpt.config.settings import KEYS, typed_form
from hpcckpt.results.report import Report
from hpcckpt.results.reports import exports, plots


def as_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html.j2").render(
        report=report,
        exports=exports,
        text=text,
        figures=plots.figures(report),
        errors=report.errors,
        settings={k: typed_form(k, v) for k, v in report.settings.items() if k in KEYS and v != ""},
    )
