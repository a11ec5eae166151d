"""Reads the small text files that users write: profiles, config files and model configs."""

import json
import re
import tomllib
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import InputError

MAX_FILE_BYTES = text.MIB
_NO_BREAK_SPACE = "\xa0"  # Lines that were pasted from a web page have them.
_TRUE_OR_FALSE = re.compile(r"(?im)^([\w \t-]+=[ \t]*)(true|false)(?=[ \t]*(#|$))")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than {text.size(MAX_FILE_BYTES)}; is it the file?")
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
