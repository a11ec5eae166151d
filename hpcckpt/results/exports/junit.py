"""Runs as JUnit XML: a suite for each, with a case for its measurement and one for each target."""

import re
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hpcckpt import text
from hpcckpt.config.settings import flag
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.targets import Target, targets_of

# XML has no way to write these, and ElementTree would write them all the same.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def as_junit(runs: Sequence[tuple[str, JudgedRun]], lost: Sequence[str] = ()) -> str:
    """Each run comes with what its study has varied. `lost` says why others cannot be opened."""
    root = Element("testsuites", name="hpcckpt")
    root.extend([_suite(f"hpcckpt {varied}".strip(), run) for varied, run in runs])
    if lost:
        case = _case(SubElement(root, "testsuite", name="hpcckpt study"), "every run is there")
        SubElement(case, "error", type="invalid", message=" ".join(lost))
    for parent in (root, *root):
        for name, tag in _COUNTED.items():
            parent.set(name, str(len(parent.findall(f".//{tag}"))))
    indent(root)
    written = _FORBIDDEN.sub(lambda found: ascii(found[0])[1:-1], tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{written}\n'


def _suite(name: str, run: JudgedRun) -> Element:
    suite, verdict = Element("testsuite", name=name), run.verdict
    if start := run.measured.start_time:
        suite.set("timestamp", start.isoformat(timespec="seconds"))
    properties = SubElement(suite, "properties")
    for key, value in _properties(run):
        SubElement(properties, "property", name=key, value=str(value))

    findings = list(map(str, verdict.findings))
    case = _case(suite, "the measurement is sound")
    if seconds := run.measured.total_seconds:
        case.set("time", f"{max(seconds, 0):.3f}")
    if not verdict.is_sound:
        SubElement(case, "error", type=verdict.outcome, message="".join(findings[:1]))
    if findings:
        SubElement(case, "system-out").text = "\n".join(findings)
    for target in targets_of(run):
        _add_result(_case(suite, f"{target.variant} meets {flag(target.setting)}"), target, run)
    return suite


def _case(suite: Element, name: str) -> Element:
    return SubElement(suite, "testcase", classname=suite.attrib["name"], name=name)


def _add_result(case: Element, target: Target, run: JudgedRun) -> None:
    limit = f"{text.figure(target.limit)} {target.unit}"
    if not run.verdict.is_sound:
        SubElement(case, "skipped", message=f"The run is {run.verdict.outcome}.")
    elif target.is_met is None:
        message = f"The run cannot tell whether it meets {limit}. Its findings say why."
        SubElement(case, "error", type="unproven", message=message)
    elif not target.is_met:
        message = f"Measured {text.figure(target.measured)} {target.unit}; the target is {limit}."
        SubElement(case, "failure", type="below-target", message=message)


def _properties(run: JudgedRun) -> Iterator[tuple[str, object]]:
    yield "outcome", run.verdict.outcome
    yield "run_id", run.measured.run_id
    yield "run_dir", run.run_dir
    yield "label", run.asked.settings.label
    yield "workload", run.asked.description
    for variant in run.variants:
        for name, phase in variant.named_phases.items():
            whose = f"{variant.name}.{name}"
            if run.is_sound(phase):
                bound = "upper_bound_" if phase.is_upper_bound else ""
                yield f"{whose}.{bound}gib_per_s", phase.timings.bytes_over_time
            if phase.waits.are_known:
                yield f"{whose}.stalls", len(phase.waits.stalls)
                yield f"{whose}.longest_stall_seconds", phase.waits.longest_stall
