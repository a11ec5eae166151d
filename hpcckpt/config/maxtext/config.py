"""The keys of a MaxText run, merged from its files, words and variables as MaxText merges them."""

import os
import re
from typing import TypeVar, cast

from hpcckpt import text
from hpcckpt.config.maxtext.files import ConfigFiles, Entries, Entry
from hpcckpt.config.settings import SPELLINGS
from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import NULLS, Key, located
from hpcckpt.workload.maxtext.installed import package_folder
from hpcckpt.workload.maxtext.models import PUBLISHED

T = TypeVar("T")
STUDENT = "student_overrides."
# In these tables of MaxText's, the user names the keys.
IN_A_FREE_TABLE = r"(generation_configs|formatting_func_kwargs|vllm_\w+|distill_\w+_map)\..*"


class MaxTextConfig:
    """`file` is the run's YAML file, if any, and `words` are the keys typed beside it.

    It remembers which keys were read, so that the user can be told of the others.
    """

    def __init__(self, file: str | None, words: Entries, python: str) -> None:
        self.file = file
        self.files = ConfigFiles(file, package_folder(python))
        self.notes: list[str] = []
        self.used: set[str] = set()
        self.overrides = words | self._variables(words)  # They win over every file.
        # In a distillation, the checkpoints are the student's.
        for key, entry in (self.files.entries | words).items():
            if key.startswith(STUDENT):
                self.used.add(key)
                self.overrides[key.removeprefix(STUDENT)] = entry
        self.entries = self.files.entries | self.overrides
        self._refuse_unknown_keys()

        name = self.get_name("model_name", parsers.name) or "default"
        self.model_name = name.lower().replace("-instruct", "")
        built_in = {
            k: Entry(v, "MaxText", k) for k, v in PUBLISHED.get(self.model_name, {}).items()
        }
        self.of_model = self.files.of_model(self.model_name) or built_in
        self.used |= self.of_model.keys()
        self.entries = self.files.entries | self.of_model | self.overrides

    def get(self, key: str, parse: parsers.Parser[T], default: T) -> T:
        """An empty value is MaxText's way to leave a key unset."""
        return self.read(key, Key(parse, nulls=(*NULLS, "")), default)

    def get_name(self, key: str, parse: parsers.Parser[str]) -> str:
        """A file may leave it empty, as base.yml does. An empty word shows an unset variable."""
        return self.read(key, Key(parse, needs_text=key in self.overrides), "")

    def get_text(self, key: str) -> str:
        self.used.add(key)
        return self.entries[key].text if key in self.entries else ""

    def is_on(self, key: str, default: bool = False) -> bool:
        return self.get(key, parsers.switch, default)

    def read(self, key: str, reader: Key, default: T) -> T:
        self.used.add(key)
        if (entry := self.entries.get(key)) is None:
            return default
        with located(f"{entry.origin}: {entry.spelling}"):
            value = reader.read(entry.value)
        return default if value is None else cast(T, value)

    def _refuse_unknown_keys(self) -> None:
        known = self.files.known_keys | SPELLINGS.keys()
        for key, entry in self.entries.items():
            table, _, name = key.rpartition(".")
            is_in_a_table = table.partition(".")[0] in known and name in known
            if not (key in known or is_in_a_table or re.fullmatch(IN_A_FREE_TABLE, key)):
                typed = name if table in known else entry.spelling
                raise InputError(f"{entry.origin}: {unknown('key', typed, known)}")
            if key in ("lora", "student_overrides") and entry.text not in ("", "{}"):
                raise InputError(f"{entry.origin}: give each key of {key} as {key}.KEY=VALUE.")

    def _variables(self, words: Entries) -> Entries:
        """MaxText takes a key's value from the variable M_KEY."""
        found = {
            name[2:].lower(): Entry(value, "the environment", name)
            for name, value in os.environ.items()
            if name.startswith("M_")
            and name.isupper()
            and name[2:].lower() in self.files.known_keys
        }
        for key in found.keys() & words.keys():
            raise InputError(
                f"{key} is given, and {found[key].spelling} is set too. MaxText refuses that. "
                "Keep one."
            )
        if found.pop("model_name", None):
            self.notes.append(
                "M_MODEL_NAME has no effect: MaxText reads it after the model's file."
            )
        if found:
            names = [entry.spelling for entry in found.values()]
            self.notes.append(f"MaxText's {text.some(names, 3)} came from the environment.")
        return found
