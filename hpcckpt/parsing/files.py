"""Reads the small text files that users write: profiles, config files and model configs."""

import json
import re
import tomllib
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import InputError

MAX_FILE_BYTES = text.MIB
_MOST_YAML_ITEMS = 256
_NO_BREAK_SPACE = "\xa0"  # Lines that were pasted from a web page have them.
_TRUE_OR_FALSE = re.compile(r"(?im)^([\w \t-]+=[ \t]*)(true|false)(?=[ \t]*(#|$))")


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise InputError(f"{path}: larger than {text.size(most_bytes)}; is it the file?")
        content = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", content).replace(_NO_BREAK_SPACE, " ")


def read_toml(path: Path) -> dict[str, object]:
    # MaxText's users write Python's True and False.
    source = _TRUE_OR_FALSE.sub(lambda match: match[1] + match[2].lower(), read_text(path))
    try:
        return tomllib.loads(source)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.") from None
    except ValueError as error:
        raise InputError(
            f'{path}: {error}. The file must be TOML, with text in quotes: size = "512MiB"'
        ) from None


def read_yaml(path: Path) -> dict[str, object]:
    """Values stay text, as they were typed: YAML would make a number of 01:30:00.

    What is nested below a list or a table of the top level is left out, so that aliases cannot
    blow a small file up.
    """
    import yaml  # Most commands read none.

    def value_of(node: yaml.Node, depth: int = 0) -> object:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if depth:
            return "..."
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, 1) for item in node.value[:_MOST_YAML_ITEMS]]
        return {value_of(key, 1): value_of(own, 1) for key, own in node.value[:_MOST_YAML_ITEMS]}

    try:
        top = yaml.compose(read_text(path), yaml.BaseLoader)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    if top is not None and not isinstance(top, yaml.MappingNode):
        raise InputError(
            f"{path}: it must be lines such as `steps: 10`, with a space after the colon."
        )
    table: dict[str, object] = {}
    for key_node, node in top.value if top else ():
        key, value = str(value_of(key_node, 1)), value_of(node)
        if table.setdefault(key, value) != value:
            raise InputError(f"{path}: {key} is given twice, with different values. Keep one.")
    return table
