"""Lets Megatron Core run on a CPU over Gloo. Import this in ranks only: the patches stay.

Megatron's own code is untouched. Two things that need CUDA are replaced: its random-number state,
and Apex's kernel that adds a weight gradient into main_grad.
"""

import functools
import sys
import types
import warnings

import torch


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _named_as_cuda(real):
    def type_name(self, *args, **kwargs):
        result = real(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.", 1) if isinstance(result, str) else result

    return type_name


def _add_weight_gradient(inputs, grad_output, main_grad):
    # Like Apex's, it leaves the version counter alone.
    main_grad.data.addmm_(grad_output.flatten(0, -2).t().float(), inputs.flatten(0, -2).float())


torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = torch.cuda.current_stream = lambda device=None: None
torch.cuda.is_current_stream_capturing = lambda: False
for _name in ("tensor", "zeros", "empty"):
    setattr(torch, _name, _on_cpu(getattr(torch, _name)))
torch.Tensor.cuda = lambda self, *args, **kwargs: self
torch.Tensor.type = _named_as_cuda(torch.Tensor.type)
sys.modules["fused_weight_gradient_mlp_cuda"] = types.SimpleNamespace(
    wgrad_gemm_accum_fp32=_add_weight_gradient, __spec__=None
)

# Compiling its fused activations would take minutes.
_compile, torch.compile = torch.compile, lambda function=None, **_: function or (lambda f: f)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils
torch.compile = _compile

# 0.16 leaves this name undefined where TransformerEngine is missing.
vars(moe_utils).setdefault("te_general_gemm", None)
random.initialize_rng_tracker(inference_rng_tracker=True)
random._get_all_rng_states = lambda: (torch.get_rng_state(),)
random._set_all_rng_states = torch.set_rng_state
