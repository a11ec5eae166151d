"""One run: a summary for the terminal, and the whole page."""

from dataclasses import replace

from hpcckpt import text
from hpcckpt.config.settings import KEYS, flag, typed_form
from hpcckpt.results.document.blocks import (
    Block,
    Document,
    Labelled,
    Section,
    Table,
    code,
    facts,
    paragraphs,
)
from hpcckpt.results.judged.run import JudgedVariant, Tuning
from hpcckpt.results.pages import run_bars, run_facts, run_pictures
from hpcckpt.results.pages.run_tables import detail_rows, headline_table, ranking_rows
from hpcckpt.results.pages.sections import figure, targets
from hpcckpt.results.worded.schema import Report
from hpcckpt.results.worded.sentences import words

_HOW_RATES_ARE_TAKEN = (
    "Rates are in GiB/s. The headline is bytes over time, until the slowest rank is done. hpcckpt "
    "checks MLPerf Storage's rules, but this is not an official MLPerf result."
)
_ABOUT_IOR = "This does what the engine raw does, with a task for each of its threads."


def summary(report: Report) -> Document:
    """Only what a reader needs first. The page has the rest."""
    lines = run_facts.of_a_restart(report) + run_facts.cold_evidence_in_brief(report.results)
    # On one machine the metadata is always warm, and a line on it would tell nothing.
    if report.machine and len({*report.machine.write_hosts, *report.machine.read_hosts}) > 1:
        lines += run_facts.metadata_cache(report.results)
    lines += run_facts.layouts(report.results)
    if report.featured:
        lines += run_facts.limits([report.featured], len(report.results) > 1, only_known=True)
    lines += run_facts.intervals(report)
    if report.settings.get("division") or not report.settings:
        lines += run_facts.for_mlperf(report)
    lines += _findings(report) + [("note", note) for note in report.caveats]
    sections = [
        Section("", [headline_table(report)]),
        _targets(report),
        Section("", facts(lines)),
        Section("", code(report.next_command and f"Next: {report.next_command}")),
    ]
    if tuning := report.tuning:
        sections += [
            Section("", [Table(ranking_rows(tuning, bool(report.settings["restore_from"])))]),
            Section("", paragraphs([words(tuning.conclusion)])),
        ]
    if tuning and not report.settings["restore_from"]:  # The code is for saves, and it made none.
        sections += [
            Section("", code(f"# Orbax\n{tuning.orbax_code}")),
            Section("", code(f"# MaxText\n{_for_maxtext(tuning)}")),
        ]
    return Document(report.headline, [report.workload], report.exit_code, sections)


def page(report: Report, featured: JudgedVariant | None) -> Document:
    """`featured` has every node's time, of which the report has only a sample."""
    results = report.results
    rates = [headline_table(report), *facts(run_facts.below_the_table(report))]
    ior = [*paragraphs([_ABOUT_IOR], True), *code(report.ior_command)] if report.ior_command else []
    evidence = run_facts.cache_evidence(results) + run_facts.metadata_cache(results)
    sections = [
        _targets(report),
        *_tuning(report),  # A sweep's answer is what its reader came for.
        Section("", run_pictures.timeline(report) or _checkpoints(report)),
        Section("The end of the log", code("\n".join(report.log_tail))),
        Section("Next", code(report.next_command)),
        Section("", [*rates, *paragraphs(report.notes, True)]),
        Section("Findings", facts(_findings(report)) or paragraphs(["None."])),
        Section("What limited the rates", facts(run_facts.limits(results, True, only_known=False))),
        *_figures(report, featured),
    ]
    folded = [
        Section("Were the reads cold?", facts(evidence)),
        Section("The machine", facts(run_facts.of_machine(report))),
        _details(report),
        *_settings(report),
        Section(f"To repeat run {report.run_id}", code(report.repeat_command, report.command)),
        Section("The same I/O with IOR", ior),
    ]
    sections += [replace(each, is_folded=True) for each in folded]
    first_error = [] if report.is_sound else [finding.message for finding in report.errors[:1]]
    lead = [report.workload, *first_error, run_facts.when(report)]
    return Document(report.headline, lead, report.exit_code, sections)


def _targets(report: Report) -> Section:
    return targets([(each.variant, each) for each in report.targets])


def _checkpoints(report: Report) -> list[Block]:
    """It stands in for the timeline in a run that has none."""
    has_rates = any(rates.gib_per_s for each in report.results for _, rates in each.phases)
    return [run_bars.checkpoints(report.results)] if has_rates else []


def _findings(report: Report) -> Labelled:
    return [(each.severity, f"{each.check}: {each.message}") for each in report.findings]


def _for_maxtext(tuning: Tuning) -> str:
    return "\n\n".join(map(words, filter(None, [tuning.maxtext_settings, tuning.maxtext_command])))


def _tuning(report: Report) -> list[Section]:
    if not (tuning := report.tuning):
        return []
    if report.settings["restore_from"]:
        return [Section(words(tuning.conclusion), [Table(ranking_rows(tuning, True))])]
    return [
        Section(words(tuning.conclusion), code(tuning.orbax_code)),
        Section("For MaxText", code(_for_maxtext(tuning))),
        Section("Ranking", [Table(ranking_rows(tuning, False))]),
    ]


def _figures(report: Report, judged: JudgedVariant | None) -> list[Section]:
    """One with nothing to show is left out."""
    results, featured, sections = report.results, report.featured, []
    if featured and judged and any(r.gib_per_s for each in results for _, r in each.phases):
        whose = f" ({featured.name})" if len(results) > 1 else ""
        sections.append(Section(f"Each node{whose}", run_pictures.nodes(judged)))
        sections.append(Section(f"Each OST{whose}", run_pictures.targets(judged)))
        if len(results) > 1:
            sections.append(Section("Engines side by side", [run_bars.engines(results)]))
        if any(result.write.stages or result.read.stages for result in results):
            sections.append(Section("Where the time went", [run_bars.stages(results)]))
        if any(result.write.step_trace for result in results):
            steps = figure(lambda plots: plots.training_steps(results, featured))
            sections.append(Section("Training steps through a save", [steps]))
    if any(launch.start_time and launch.end_time for launch in report.launches):
        sections.append(Section("Launches", [run_bars.launches(report.launches)], is_folded=True))
    return sections


def _details(report: Report) -> Section:
    start_ups = [
        f"Start-up of {launch.name} on {text.count(launch.nodes, 'node')}: "
        + ", ".join(f"{k.replace('_', ' ')} {v:.1f} s" for k, v in launch.start_up_seconds.items())
        for launch in report.launches
        if launch.start_up_seconds
    ]
    notes = paragraphs([_HOW_RATES_ARE_TAKEN, *start_ups], True)
    return Section("Details", [Table(detail_rows(report)), *notes])


def _settings(report: Report) -> list[Section]:
    settings = [(k, typed_form(k, v)) for k, v in report.settings.items() if k in KEYS]
    typed = set(report.command.split())  # It names exactly those that were chosen.
    chosen = [(k, v) for k, v in settings if typed & {flag(k), flag(f"no_{k}")}]
    others = [each for each in settings if each not in chosen]
    return [
        Section("Settings", facts(chosen)),
        Section("The defaults of hpcckpt and of the site", facts(others), is_minor=True),
        Section("Versions", facts(_versions(report)), is_minor=True),
    ]


def _versions(report: Report) -> Labelled:
    """One that changed between launches is given for each."""
    found = []
    for name in report.versions:
        own = {each.name: each.versions[name] for each in report.launches if name in each.versions}
        each_own = ", ".join(f"{version} in {launch}" for launch, version in own.items())
        found.append((name, each_own if len(set(own.values())) > 1 else report.versions[name]))
    return found
