"""What was recorded, and what was asked for, as frozen values. Nothing here judges."""
