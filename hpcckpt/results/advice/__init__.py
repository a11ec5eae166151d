"""What to do about the figures: settings, checkpoint intervals and comparisons."""
