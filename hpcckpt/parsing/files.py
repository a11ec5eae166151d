"""Reads the small text files that users write: profiles, config files and model configs."""

import itertools
import json
import re
import tomllib
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import InputError

MAX_FILE_BYTES = text.MIB
MAX_KEY_PARTS = 32  # tomllib's time and memory grow with the square of their number.
MAX_YAML_VALUES = 20_000  # PyYAML takes about a second for these.
_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_TOO_MANY_PARTS = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_KEY_PARTS}}}")
_NO_BREAK_SPACE = "\xa0"  # Lines that were pasted from a web page have them.
_TRUE_OR_FALSE = re.compile(r"(?im)^([\w. \t-]+=[ \t]*)(true|false)(?=[ \t]*(#|$))")


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise InputError(f"{path}: larger than {text.size(most_bytes)}; is it the right file?")
        content = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", content).replace(_NO_BREAK_SPACE, " ")


def read_toml(path: Path) -> dict[str, object]:
    """A decimal number stays text, as it was typed: a label of 1.10 is not 1.1."""
    # MaxText's users write Python's True and False.
    source = _TRUE_OR_FALSE.sub(lambda match: match[1] + match[2].lower(), read_text(path))
    if found := _TOO_MANY_PARTS.search(source):
        line = source.count("\n", 0, found.start()) + 1
        raise InputError(
            f"{path}: line {line}: a key may have at most {MAX_KEY_PARTS} dotted parts. "
            "Is it the right file?"
        )
    try:
        return tomllib.loads(source, parse_float=str)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.") from None
    except ValueError as error:
        raise InputError(
            f'{path}: {error}. The file must be TOML, with text in quotes: size = "512MiB"'
        ) from None


def read_yaml(path: Path) -> dict[str, object]:
    """Values stay text, as they were typed: YAML would make a number of 01:30:00.

    Only YAML's null becomes None.
    """
    import yaml  # Most commands read no YAML.

    composed, expanded = itertools.count(1), itertools.count(1)

    def check_count(values: int) -> None:
        if values > MAX_YAML_VALUES:
            raise InputError(
                f"{path}: over {MAX_YAML_VALUES:,} keys and values. Is it the right file? "
                "Write a list of nodes as nid[001-999]."
            )

    class CountingLoader(yaml.BaseLoader):
        def compose_node(
            self, parent: yaml.Node | None, index: yaml.Node | int | None
        ) -> yaml.Node:
            check_count(next(composed))
            return super().compose_node(parent, index)

    def value_of(node: yaml.Node) -> object:
        check_count(next(expanded))  # Aliases can make a small file stand for a huge one.
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _YAML_NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return list(map(value_of, node.value))
        table: dict[str, object] = {}
        for key_node, value_node in node.value:
            key, value = str(value_of(key_node)), value_of(value_node)
            if table.setdefault(key, value) != value:
                raise InputError(f"{path}: {key} is given twice, with different values. Keep one.")
        return table

    try:
        top = yaml.compose(read_text(path), CountingLoader)
        table = value_of(top) if top else {}
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(table, dict):
        raise InputError(
            f"{path}: it must be lines such as `steps: 10`, with a space after the colon."
        )
    return table
