"""A study's runs side by side, and its curves."""

from hpcckpt import text
from hpcckpt.results.compared.study import JudgedStudy
from hpcckpt.results.document.blocks import Document, Rows, Section, Table, facts, paragraphs
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, headline
from hpcckpt.results.pages import run_facts, sections
from hpcckpt.results.pages.run_tables import rate_cell


def document(study: JudgedStudy) -> Document:
    names = [member.name for member, _ in study.members]
    conclusions = [f"{curve.name}, {curve.phase}: {curve.conclusion}" for curve in study.scaling]
    plots = sections.rate_plots(study.scaling, names, study.runs)
    parts = [
        sections.targets(list(zip(names, study.runs, strict=True))),
        *plots[:1],
        Section("Runs", [Table(_rows(study, with_range=True), _rows(study, with_range=False))]),
        Section("Saturation", paragraphs(conclusions)),
        sections.findings(study.verdict.findings, "No findings."),
        *plots[1:],
        *_machine([run for run in study.runs if run.measured.machine]),
    ]
    varied = " and ".join(study.members[0][0].varied) if study.members else "nothing"
    lead = f"a study of {text.count(len(names), 'run')}, varying {varied}"
    return Document(headline(study.verdict, study.runs), [lead], study.verdict.exit_code, parts)


def _rows(study: JudgedStudy, with_range: bool) -> Rows:
    def cells(run: JudgedRun, phase: JudgedPhase) -> list[str]:
        limit = phase.cause.limit if phase.cause else "unclear"
        return [rate_cell(phase, with_range), limit] if run.is_sound(phase) else ["-", "-"]

    rows = [["run", "engine", "write GiB/s", "limited by", "read GiB/s", "limited by", "cache", ""]]
    for member, run in study.members:
        verdict = "" if run.verdict.valid else run.verdict.in_a_table
        shown = [
            each for each in run.variants if run.is_sound(each.write) or run.is_sound(each.read)
        ]
        for each in shown:
            figures = [*cells(run, each.write), *cells(run, each.read), each.read.cache]
            rows.append([member.name, each.name, *figures, verdict])
        if not shown:
            rows.append([member.name, *["-"] * 6, verdict])
    return rows


def _machine(started: list[JudgedRun]) -> list[Section]:
    if not started:
        return []
    largest = max(reversed(started), key=lambda run: run.asked.settings.nodes)
    about = [("date", run_facts.when(started[0])), ("storage", largest.location)]
    about += [*run_facts.machine(largest), ("largest run", largest.asked.command)]
    return [Section("The machine", facts(about), on_page_only=True, is_folded=True)]
