"""Orbax with the handler of hpcckpt.direct, used as a training script would use it."""
