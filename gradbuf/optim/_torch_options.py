"""What torch's get_state_dict(), set_state_dict() and their kin have been asked for.

They call an optimizer's state_dict() and load_state_dict() without arguments, and take all that is
no DTensor to be whole. So only their frames tell that the caller wants the full state.
"""

from __future__ import annotations

import inspect

_MODULE = "torch.distributed.checkpoint.state_dict"


def asked_for(option: str) -> bool:
    """Whether one of them is running, with this field of StateDictOptions set."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == _MODULE:
            if getattr(frame.f_locals.get("options"), option, False):
                return True
        frame = frame.f_back
    return False
