"""Reads a MaxText run, given as its YAML file and its KEY=VALUE words, as hpcckpt settings."""
