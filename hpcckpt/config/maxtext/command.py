"""The command line of a MaxText run, which `tune` prints again with its advice in it."""

import re
import shlex
from collections.abc import Mapping

import msgspec

from hpcckpt.masking import HIDDEN, mask_passwords
from hpcckpt.parsing.keys import plain_key

TRAINER = "maxtext.trainers.pre_train.train"
LAUNCHER = "python -m hpcckpt.maxtext"
CHUNK_SIZE = "checkpoint_storage_pytree_chunk_size_bytes"
REPLICA_PARALLEL = "checkpoint_save_use_replica_parallel"
UNRELEASED_KEYS = (CHUNK_SIZE, REPLICA_PARALLEL)  # Only a patched MaxText has them.
# The pattern in masking.py would also hide tokenizer_path and key_proj.
_SECRET = re.compile(r"(.*[_.])?(token|secret|passw\w*|passphrase|credentials?|key)")


class MaxTextCommand(msgspec.Struct, frozen=True, kw_only=True):
    words: tuple[str, ...]  # Its YAML file and its KEY=VALUE words, with secrets hidden.
    needs: dict[str, str] = {}  # Keys to add, or MaxText would not start or not save.
    is_post_training: bool = False  # Those trainers save through Tunix, with its settings.
    shares_writing: bool = True  # Whether Orbax lets its replicas share the writing.
    has_real_step: bool = True  # Whether --train-step is the user's, and not tune's default.

    @property
    def is_patched(self) -> bool:
        return any(key_of(word) in UNRELEASED_KEYS for word in self.words)

    def with_keys(self, keys: Mapping[str, object], on_direct: bool) -> str:
        """A shell line in which these keys replace the user's own."""
        keys = {**self.needs, **keys}
        words = [word for word in self.words if key_of(word) not in keys]
        words += [f"{key}={value}" for key, value in keys.items()]
        return f"{LAUNCHER if on_direct else 'python -m'} {TRAINER} {shlex.join(words)}"


def masked(word: str) -> str:
    key, equals, value = word.partition("=")
    is_secret = value and _SECRET.fullmatch(plain_key(key))
    return key + equals + (HIDDEN if is_secret else mask_passwords(value))


def key_of(word: str) -> str:
    return plain_key(word.partition("=")[0])
