"""Applies the option `on_dropped` to content that a model is not shown."""

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.options import Options


def dropped(warning: str, options: Options) -> str:
    """Returns the warning that some content was left out. Under `on_dropped=error`, raises it instead."""
    if options.on_dropped == "error":
        raise ItemError("dropped_content", f"{warning} (on_dropped=error)")
    return warning
