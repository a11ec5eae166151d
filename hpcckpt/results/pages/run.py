"""One run: a summary for the terminal, and the whole page."""

from collections.abc import Sequence
from dataclasses import replace

from hpcckpt import text
from hpcckpt.config.settings import KEYS, flag, typed_form
from hpcckpt.results.document.blocks import Document, Labelled, Section, code, facts, paragraphs
from hpcckpt.results.judged import notes
from hpcckpt.results.judged.run import JudgedRun, headline
from hpcckpt.results.judged.tuning import Tuning
from hpcckpt.results.pages import run_charts, run_facts, run_tables, sections

_HOW_RATES_ARE_TAKEN = (
    "Rates are in GiB/s. The headline is bytes over time, until the slowest rank is done. hpcckpt "
    "checks MLPerf Storage's rules, but this is not an official MLPerf result."
)
_ABOUT_IOR = "This does what the engine raw does, with a task for each of its threads."


def summary(run: JudgedRun, without_notes: Sequence[str] = ()) -> Document:
    """Only what a reader needs first. The page has the rest."""
    measured, machine = run.measured, run.measured.machine
    lines = run_facts.restart(run) + run_facts.cold_evidence_in_brief(run)
    # On one machine the metadata is always warm, and a line on it would tell nothing.
    if machine and len({*machine.write_hosts, *machine.read_hosts}) > 1:
        lines += run_facts.metadata_cache(run)
    lines += run_facts.layouts(run) + run_facts.known_limits(run) + run_facts.intervals(run)
    if run.asked.entry.division or measured.mlperf:
        lines += run_facts.for_mlperf(run)
    lines += _findings(run)
    lines += [("note", note) for note in notes.caveats(run) if note not in without_notes]
    parts = [
        Section("", [run_tables.rates(run)]),
        sections.targets([("", run)]),
        Section("", facts(lines)),
        Section("", code(measured.next_command and f"Next: {measured.next_command}")),
    ]
    if tuning := run.tuning:
        parts += [
            Section("", [run_tables.ranking(run, tuning)]),
            Section("", paragraphs([tuning.conclusion])),
            Section("", code(tuning.orbax_code and f"# Orbax\n{tuning.orbax_code}")),
            Section("", code(tuning.maxtext_settings and f"# MaxText\n{_for_maxtext(tuning)}")),
        ]
    lead = [run.asked.description]
    return Document(headline(run.verdict, [run]), lead, run.verdict.exit_code, parts)


def page(run: JudgedRun) -> Document:
    measured, asked = run.measured, run.asked
    rates = [run_tables.rates(run), *facts(run_facts.below_the_table(run))]
    ior = [*paragraphs([_ABOUT_IOR], True), *code(asked.ior_command)] if asked.ior_command else []
    evidence = run_facts.cache_evidence(run) + run_facts.metadata_cache(run)
    parts = [
        sections.targets([("", run)]),
        *_tuning(run),  # A sweep's answer is what its reader came for.
        Section("", run_charts.timeline(run)),
        Section("The end of the log", code("\n".join(measured.log_tail))),
        Section("Next", code(measured.next_command)),
        Section("", [*rates, *paragraphs(notes.all_notes(run), True)]),
        Section("Findings", facts(_findings(run)) or paragraphs(["None."])),
        Section("What limited the rates", facts(run_facts.limits(run))),
        *_charts(run),
    ]
    folded = [
        Section("Launches", run_charts.launches(measured.launches)),
        Section("Were the reads cold?", facts(evidence)),
        Section("The machine", facts(run_facts.machine(run))),
        _details(run),
        *_settings(run),
        Section(f"To repeat run {measured.run_id}", code(measured.repeat_command, asked.command)),
        Section("The same I/O with IOR", ior),
    ]
    parts += [replace(each, is_folded=True) for each in folded]
    first_error = [] if run.verdict.is_sound else [each.message for each in run.verdict.errors[:1]]
    lead = [asked.description, *first_error, run_facts.when(run)]
    return Document(headline(run.verdict, [run]), lead, run.verdict.exit_code, parts)


def _findings(run: JudgedRun) -> Labelled:
    return [(each.severity, str(each)) for each in run.verdict.findings]


def _for_maxtext(tuning: Tuning) -> str:
    return "\n\n".join(filter(None, [tuning.maxtext_settings, tuning.maxtext_command]))


def _tuning(run: JudgedRun) -> list[Section]:
    if not (tuning := run.tuning):
        return []
    if not tuning.orbax_code:
        return [Section(tuning.conclusion, [run_tables.ranking(run, tuning)])]
    return [
        Section(tuning.conclusion, code(tuning.orbax_code)),
        Section("For MaxText", code(_for_maxtext(tuning))),
        Section("Ranking", [run_tables.ranking(run, tuning)]),
    ]


def _charts(run: JudgedRun) -> list[Section]:
    featured, has_several = run.featured, len(run.variants) > 1
    if not (featured and any(each.timings.gib_per_s for v in run.variants for each in v.phases)):
        return []
    whose = f" ({featured.name})" if has_several else ""
    parts = [
        Section(f"Each node{whose}", run_charts.nodes(featured)),
        Section(f"Each OST{whose}", run_charts.targets(featured)),
        Section("Engines side by side", run_charts.engines(run) if has_several else []),
        Section("Where the time went", run_charts.stages(run)),
    ]
    if any(each.training and each.training.trace for each in run.measured.variants):
        steps = sections.plot(lambda plots: plots.training_steps(run))
        parts.append(Section("Training steps through a save", [steps]))
    return parts


def _details(run: JudgedRun) -> Section:
    start_ups = [
        f"Start-up of {launch.name} on {text.count(launch.nodes, 'node')}: "
        + ", ".join(f"{k.replace('_', ' ')} {v:.1f} s" for k, v in launch.start_up_seconds.items())
        for launch in run.measured.launches
        if launch.start_up_seconds
    ]
    small_print = paragraphs([_HOW_RATES_ARE_TAKEN, *start_ups], True)
    return Section("Details", [run_tables.details(run), *small_print])


def _settings(run: JudgedRun) -> list[Section]:
    settings = [(k, typed_form(k, v)) for k, v in run.asked.shared_settings.items() if k in KEYS]
    typed = set(run.asked.command.split())  # It names exactly those that were chosen.
    chosen = [(k, v) for k, v in settings if typed & {flag(k), flag(f"no_{k}")}]
    others = [each for each in settings if each not in chosen]
    return [
        Section("Settings", facts(chosen)),
        Section("The defaults of hpcckpt and of the site", facts(others), is_minor=True),
        Section("Versions", facts(run_facts.versions(run)), is_minor=True),
    ]
