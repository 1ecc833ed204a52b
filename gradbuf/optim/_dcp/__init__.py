"""Makes torch.distributed.checkpoint work with gradbuf's optimizers.

Its load() fills the keys of a *template*, the state_dict() of the optimizer that is to resume. But
that optimizer cannot know what was saved: which parameters had state, whether there were masters,
and how the state was cut. So gradbuf fits the template to the checkpoint before anything is read.
"""

import functools

from gradbuf._torch import patches


@functools.cache
def install() -> None:
    # These import torch.distributed.checkpoint, which is slow unless an optimizer has been built.
    from gradbuf.optim._dcp import named_state, planner

    patches.replace_optimizer_setters(
        named_state.gradbuf_optimizer_in, named_state.arranged_for, named_state.for_other_optimizers
    )
    patches.around_checkpoint_loads(planner.fitting_templates)
