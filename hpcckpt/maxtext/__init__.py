"""Runs MaxText, unedited, on hpcckpt.direct: python -m hpcckpt.maxtext MODULE [ARGS...]"""
