"""The form of flatten_optimizer_state_dict, whose keys are "<section>.<parameter>.<entry>"."""

from typing import Any

from gradbuf._torch import set_nested
from gradbuf.optim._state import State

STATE, GROUPS = "state.", "param_groups."


def take_apart(flat: dict[Any, Any]) -> dict[str, State]:
    """Removes the optimizer's keys, and returns their entries by "<section>.<parameter>"."""
    keys = [key for key in flat if isinstance(key, str)]
    names = {key[len(GROUPS) :].rpartition(".")[0] for key in keys if key.startswith(GROUPS)}
    owners = {section + name for section in (STATE, GROUPS) for name in names}
    parts: dict[str, State] = {}
    for key in keys:
        owner = key
        while owner and owner not in owners:
            owner = owner.rpartition(".")[0]
        if owner:
            path = key[len(owner) + 1 :].split(".")
            set_nested(parts.setdefault(owner, {}), path, flat.pop(key))
    return parts


def put_together(flat: dict[Any, Any], parts: dict[str, State]) -> None:
    for owner, entries in parts.items():
        flat.update({f"{owner}.{key}": value for key, value in entries.items()})


def section(parts: dict[str, State], prefix: str) -> dict[str, State]:
    """By the parameter's name."""
    return {key[len(prefix) :]: part for key, part in parts.items() if key.startswith(prefix)}
