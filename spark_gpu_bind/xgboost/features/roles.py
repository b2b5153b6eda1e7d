"""The parts that columns play besides being features."""

from collections.abc import Sequence

LABEL, WEIGHT, MARGIN, GROUP, VALIDATION = "label", "weight", "base_margin", "group", "validation"
ROLES = (LABEL, WEIGHT, MARGIN, GROUP, VALIDATION)


def names(given: str | Sequence[str]) -> list[str]:
    """One column name or several, as a list."""
    return [given] if isinstance(given, str) else list(given)
