"""Hides the values of variables, and passwords, in all that is meant to be shared.

plan.json, the scripts and the logs hold them as they are. Reports, pages, exports and metadata.json
take every shell line and every word of a job's output through this module.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

HIDDEN = "***"
SECRET_NAME = "token|secret|passw|passphrase|credential|key"  # Part of a name, in any letter case.
SHORTEST_SECRET = 6  # Hiding every 1 or true would leave nothing of a message.

# One word of a shell line. It errs toward taking too much.
_WORD = r"""(?:
    \\".*?\\" | "(?:\\.|[^"\\])*" | '[^']*' | `[^`]*` | \$?\((?:[^()]|\([^()]*\))*\) | \$\{[^}]*\}
    | \\. | [^\s;&|<>()'"`\\]
)++ | ["'`(].*"""
# Where it begins a word, a name may hold dots and dashes, or follow a short option: -eNAME=VALUE.
_NAME = r"""(?P<name>(?<![^\s'"=,])-?[A-Za-z_][\w.-]*|(?<![\w.-])[A-Za-z_]\w*)(?:\[\w*\])?[+:]?="""
_ARGUMENTS = rf"(?>{_WORD})(?:\s+(?>{_WORD}))*+"
_SECRET_OPTION = rf"(?<![\w-])--?[\w-]*(?:{SECRET_NAME}|pass\b|auth\b)[\w-]*"


def _patterns(*sources: str) -> list[re.Pattern[str]]:
    return [re.compile(source, re.VERBOSE | re.IGNORECASE) for source in sources]


# In each, the group `value` is what is hidden.
_VARIABLES = _patterns(
    rf"(?<!['\"])(?P<quote>['\"]){_NAME}(?P<value>.*?)(?=(?P=quote)(?:\s|$)|$)",  # 'NAME=a b'
    rf"{_NAME}(?P<value>{_WORD})",
    rf"(?<!\S)(?:-g?env|-{{0,2}}setenv)\s+(?P<name>\w+)\s+(?P<value>{_WORD})",
    rf"\bprintf\s+-v\s*(?P<name>\w+)\s+(?P<value>{_ARGUMENTS})",
)
_PASSWORDS = _patterns(
    r"(?<=://)(?P<value>[^\s/:]*:\S*|[^\s/]+)(?=@)",  # A password may hold a slash.
    r"(?<![\w/])[\w.-]+:(?P<value>[^\s/@:,]+)(?=@[A-Za-z][\w-]*\.)",  # user:password@host.domain
    rf"(?<![\w-])(?:\w*(?:{SECRET_NAME})\w*|pass)=(?P<value>[^\s,]+)",  # Of a mount, or a URL.
    r"(?:authorization:\s*(?:\w+\s+)?|bearer\s+|(?:token|api-key):\s+)(?P<value>[^\s'\"]+)",
)
_PASSWORDS_IN_COMMANDS = _patterns(
    rf"{_SECRET_OPTION}(?:=|\s+(?!-))(?P<value>{_WORD})",
    rf"(?<!\S)(?:-u|--user)[=\s]*(?=\S*:)(?P<value>{_WORD})",
    rf"\b(?:sshpass|login)\b[^;&|]*?\s-p\s*(?P<value>{_WORD})",
    rf"\w\s+login\s+(?:--\S+\s+)*(?P<value>(?!-)(?:{_WORD}))(?=\s*(?:[;&|]|$)|\s+--?\w)",
    rf"\b(?:mysql|mariadb)[^;&|]*?\s(?-i:-p)(?P<value>{_WORD})",
    r"""(?<!\S)(?:-H|--header)[=\s]*(?P<quote>['"])[\w-]+:\s*(?:(?:basic|bearer)\s+)?
        (?P<value>.*?)(?=(?P=quote)(?:[\s;&|]|$)|$)""",
    # What is piped to a command, or into a file.
    rf"\b(?:echo|printf)\s+(?P<value>{_ARGUMENTS})(?=\s*(?:\|(?!\|)|>))",
    rf"<<<\s*(?P<value>{_WORD})",
)
_IN_COMMANDS = _VARIABLES + _PASSWORDS_IN_COMMANDS + _PASSWORDS
_LISTED_VARIABLE = re.compile(rf"^(?:declare -\w+ )?{_NAME}(?P<value>.+)", re.MULTILINE)
_WORDS = re.compile(_WORD, re.VERBOSE)
_REFERENCE = re.compile(r"\$\{?(\w+)\}?")


def mask_command(line: str) -> str:
    """Hides the values and passwords in a shell line, and leaves the rest as it is."""

    def mask_inside_quotes(word: re.Match[str]) -> str:
        inner = _inner_line(word[0])
        masked = inner and mask_command(_hide(inner, [_LISTED_VARIABLE]))
        return word[0] if masked == inner else shlex.quote(masked)

    return _hide(_WORDS.sub(mask_inside_quotes, line), _IN_COMMANDS)


def mask_passwords(text: str) -> str:
    """Hides only passwords, as in a mount's options, whose other values belong in a report."""
    return _hide(text, _PASSWORDS)


def mask_commands(lines: Sequence[str]) -> list[str]:
    """Lines that differ only in what is hidden get a number, so that they still differ."""
    versions: dict[str, list[str]] = {}
    for line in dict.fromkeys(lines):
        versions.setdefault(mask_command(line), []).append(line)
    numbered = {
        line: f"{masked} #{number}" if alike[1:] else masked
        for masked, alike in versions.items()
        for number, line in enumerate(alike, 1)
    }
    return [numbered[line] for line in lines]


class OutputMask:
    """Hides secrets in what a run's jobs print, where a value may appear without its name."""

    def __init__(
        self,
        lines: Iterable[str] = (),
        variables: Mapping[str, str] | None = None,
        public: Sequence[str] = (),
        settings: Collection[str] = (),
    ) -> None:
        """`lines` and `variables` are the run's own. `public` holds the paths that a report shows
        anyway, and `settings` the names whose NAME=VALUE is no variable.
        """
        self._lines = sorted(lines, key=len, reverse=True)
        self._public, self._settings = public, settings
        values = [value for line in self._lines for value in _values_in(line)]
        values += (variables or {}).values()
        self._referenced = set(_REFERENCE.findall(" ".join([*self._lines, *values])))
        pieces = [piece for value in values for piece in _REFERENCE.split(value)[::2]]
        self.secrets = self._worth_hiding([*values, *pieces])

    def __call__(self, output: str) -> str:
        for line in self._lines:
            output = output.replace(line, mask_command(line))
        inherited = [
            value
            for name, value in os.environ.items()
            if name in self._referenced or re.search(SECRET_NAME, name, re.IGNORECASE)
        ]
        for secret in self._worth_hiding([*self.secrets, *inherited]):
            output = output.replace(secret, HIDDEN)
        patterns = [_LISTED_VARIABLE, *_IN_COMMANDS]
        return "\n".join(_hide(line, patterns, self._settings) for line in output.split("\n"))

    def _worth_hiding(self, values: Iterable[str]) -> list[str]:
        """The long ones that are not public. The longest come first, as they may hold others."""
        found = {
            value
            for value in values
            if len(value) >= SHORTEST_SECRET and not any(value in path for path in self._public)
        }
        return sorted(found, key=lambda value: (-len(value), value))


def _hide(text: str, patterns: Sequence[re.Pattern[str]], spared: Collection[str] = ()) -> str:
    def hide(found: re.Match[str]) -> str:
        if found.groupdict().get("name") in spared:
            return found[0]
        return text[found.start() : found.start("value")] + HIDDEN

    for pattern in patterns:
        text = pattern.sub(hide, text)
    return text


def _unquoted(word: str) -> str:
    try:
        return re.sub(r"\\([$`])", r"\1", " ".join(shlex.split(word)))  # shlex leaves those two.
    except ValueError:
        return word


def _inner_line(word: str) -> str:
    """The inside of a quoted word, which may be a shell line, as for bash -c. Else empty."""
    inner = _unquoted(word)
    return inner if len(inner) < len(word) and not _LISTED_VARIABLE.match(word) else ""


def _values_in(line: str) -> Iterator[str]:
    """The values to hide in a line, each as it is written and as the shell reads it."""
    for pattern in _IN_COMMANDS:
        for found in pattern.finditer(line):
            yield from (found["value"], _unquoted(found["value"]))
    for inner in filter(None, map(_inner_line, _WORDS.findall(line))):
        yield from (found["value"] for found in _LISTED_VARIABLE.finditer(inner))
        yield from _values_in(inner)
