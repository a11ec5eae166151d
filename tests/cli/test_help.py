"""The help opens with a dozen options and examples that work, and leaves no option out."""

import re
import shlex

import pytest

from hpcckpt.cli import cli
from hpcckpt.cli.help import USUAL_HEADING, SettingsCommand
from tests.support import hpcckpt, rendered

COMMANDS = [name for name, each in cli.commands.items() if isinstance(each, SettingsCommand)]


def flags_in(text):
    return re.findall(r"^  (?:-h, )?--(?:\[no-\])?([\w-]+)", text, re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_dozen_options_come_first_and_every_option_comes_once(command):
    page = hpcckpt(f"{command} --help").expect(0).out
    opening = page.partition("Examples:")[0]
    assert USUAL_HEADING in opening and len(flags_in(opening)) == 12
    options = [p for p in cli.commands[command].params if not getattr(p, "hidden", True)]
    assert sorted(flags_in(page)) == sorted(["help", *(p.opts[0][2:] for p in options)])
    assert max(map(len, page.splitlines())) <= 100


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_plan(command):
    rendered("", at="RUN")
    page = hpcckpt(f"{command} --help").out
    examples = re.findall(rf"^  hpcckpt {command} (.*)", page.partition("Examples:")[2], re.M)
    assert examples
    for example in examples:
        words = [word for word in shlex.split(example) if word != "--wait"]
        if command in ("tune", "study"):
            words.append("--render-only")
        hpcckpt("render" if command in ("run", "submit", "doctor") else command, *words).expect(0)
