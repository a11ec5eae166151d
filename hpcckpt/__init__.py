"""A checkpoint benchmark for batch-scheduled clusters."""

from pathlib import Path

__version__ = "0.3.0"


def data_folder(name: str) -> Path:
    """`templates` or `site_profiles`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
