"""Layers that add their weight gradient into main_grad themselves."""

import torch
from torch.nn import functional

from support.oracle import Stack


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.weight
        returned = grad.t() @ x
        if hasattr(weight, "main_grad"):
            if weight.is_cuda:
                # Holds the write back, so that a reader on another stream would miss it.
                torch.cuda._sleep(5_000_000)
            weight.main_grad.add_(returned)
            returned = None
            if hasattr(weight, "grad_added_to_main_grad"):
                weight.grad_added_to_main_grad = True
                fill = 0 if getattr(weight, "zero_out_wgrad", False) else torch.nan
                returned = torch.full_like(weight, fill)
        return grad @ weight, returned


class FusedStack(Stack):
    """A negative index uses that layer's weight in an ordinary operation, as a tied layer would."""

    def apply_layer(self, index, x):
        layer = self.layers[abs(index)]
        linear = _FusedLinear.apply if index >= 0 else functional.linear
        return torch.tanh(linear(x.to(layer.weight.dtype), layer.weight) + layer.bias).float()
