"""The optimizer's kernels in plain PyTorch: the oracle for the others, and their fallback."""

from typing import NamedTuple

import torch

from gradbuf.kernels.rounding_reference import rounded


class Coefficients(NamedTuple):
    """What AdamW needs for one tensor. The kernels read them as a row of fp32, in this order."""

    grad_factor: torch.Tensor
    decay: torch.Tensor
    one_minus_beta1: torch.Tensor
    beta2: torch.Tensor
    one_minus_beta2: torch.Tensor
    step_size: torch.Tensor
    root_factor: torch.Tensor
    eps: torch.Tensor


class AdamRow(NamedTuple):
    """Dense tensors of one layout. An fp32 weight is its own master."""

    grad: torch.Tensor
    weight: torch.Tensor
    master: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor


class AdamColumns(NamedTuple):
    """Many AdamRows, as a list for each field."""

    grads: list[torch.Tensor]
    weights: list[torch.Tensor]
    masters: list[torch.Tensor]
    exp_avgs: list[torch.Tensor]
    exp_avg_sqs: list[torch.Tensor]


@torch.no_grad()
def norm(grad: torch.Tensor, scaled_by: torch.Tensor) -> torch.Tensor:
    """Returns the sum of (grad / scaled_by) ** 2 and the number of zeros, in float64."""
    squares = (grad * scaled_by.float().reciprocal()).square().sum(dtype=torch.float64)
    return torch.stack([squares, (grad == 0).sum().double()])


@torch.no_grad()
def adamw(
    row: AdamRow, c: Coefficients, proceed: torch.Tensor, noise: list[torch.Tensor] | None = None
) -> None:
    """`noise` is for moments in bf16. The weight's update takes them before they are rounded."""
    # A weight that is not its master's rounding has been loaded or edited since the last step.
    unedited = row.master.to(row.weight.dtype) == row.weight
    master = torch.where(unedited, row.master, row.weight.float())
    grad = row.grad * c.grad_factor
    old = row.exp_avg.float()
    average = old + (grad - old) * c.one_minus_beta1
    square = row.exp_avg_sq.float() * c.beta2 + grad * c.one_minus_beta2 * grad
    # torch's own fp32 square root is not correctly rounded in every build.
    root = square.double().sqrt().float()
    master = master * c.decay - average * c.step_size / (root * c.root_factor + c.eps)
    if noise is not None:
        average, square = rounded(average, noise[0]), rounded(square, noise[1])
    for target, value in zip(row[1:], (master, master, average, square), strict=True):
        target.copy_(torch.where(proceed != 0, value, target.float()))
