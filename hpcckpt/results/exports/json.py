"""Any report as JSON."""

import json

import msgspec

from hpcckpt.results.worded.sentences import words


def as_json(report: object) -> str:
    # Not msgspec's encoder, which refuses a path that is not UTF-8.
    return (
        json.dumps(msgspec.to_builtins(report, enc_hook=words), indent=2, ensure_ascii=False) + "\n"
    )
