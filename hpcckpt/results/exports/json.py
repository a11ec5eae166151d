"""Any report as JSON."""

import msgspec

from hpcckpt.results.worded.sentences import words


def as_json(report: object) -> str:
    return msgspec.json.format(msgspec.json.encode(report, enc_hook=words)).decode() + "\n"
