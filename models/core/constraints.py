"""The form of a reference that lists IFEval's constraints, and so is no answer to show to a judge."""

from collections.abc import Mapping

CONSTRAINT_KEYS = frozenset({"instruction_id_list", "kwargs"})


def is_constraints(reference: object) -> bool:
    return isinstance(reference, Mapping) and reference.keys() == CONSTRAINT_KEYS
