"""How a rank lives through a history with gradbuf, beside the oracle."""

import contextlib
import functools
import re
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import gradbuf
from support import history_oracle as oracle
from support.histories import OURS, AddGroup, Join, Release, Start, Step, Toggle, WrapAgain, draw
from support.oracle import in_backward
from support.stepping import masters_of


@functools.cache
def _groups(ranks, has_experts):
    """Collective. Those of the first `ranks` ranks, and None on the others."""
    members = list(range(ranks))
    axes = {"data": [members]}
    if has_experts:
        axes["expert"] = [members[i : i + oracle.EXPERTS] for i in members[:: oracle.EXPERTS]]
        axes["expert_data"] = [members[i :: oracle.EXPERTS] for i in range(oracle.EXPERTS)]
    own = {axis: dist.new_subgroups_by_enumeration(lists)[0] for axis, lists in axes.items()}
    return gradbuf.ParallelGroups(**own) if dist.get_rank() < ranks else None


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, slope):
        ctx.weight, ctx.slope = weight, slope
        return (weight.float() * slope).sum()

    @staticmethod
    def backward(ctx, grad):
        ctx.weight.main_grad.add_(grad * ctx.slope)
        return None, None


class _Linear(nn.ParameterDict):
    """Its gradients do not depend on its weights, so no rounding is amplified."""

    __call__ = nn.Module.__call__

    def forward(self, start, slopes, direct):
        terms = [
            _Fused.apply(self[name], slope)
            if name in direct
            else (self[name].float() * slope).sum()
            for name, slope in slopes.items()
            if self[name].requires_grad
        ]
        return sum(terms, start * 1)


@functools.cache
def _unknown(kind):
    """A subclass may need whole tensors, for all that gradbuf knows."""
    return type(kind.__name__, (kind,), {"__module__": kind.__module__})


def _fail():
    raise MemoryError


class _Run:
    def __init__(self, rank, history, folder):
        self._rank, self._history, self._folder = rank, history, folder
        self._frozen, self._added = set(history.frozen), []
        self.start = self.groups = self.model = self.optimizer = self.norms = None

    def follow(self, event):
        """Ranks that are not training at present only keep track."""
        if isinstance(event, Start):
            return self._restart(event)
        if isinstance(event, Toggle):
            self._frozen ^= {event.name}
        if isinstance(event, AddGroup):
            self._added.append(event.name)
        if self.groups is None:
            return
        match event:
            case Step():
                self._step(event)
            case Toggle(name):
                self.module[name].requires_grad_(name not in self._frozen)
            case AddGroup(name):
                self.optimizer.add_param_group(self._group_of(name))
            case Release():
                self.model.release_grad_buffer()
            case WrapAgain(wrapping):
                self.module.zero_grad()
                self._wrap(wrapping)
            case Join(steps):
                self.module.zero_grad()
                with self.model.join():
                    for step in (step for step in steps if step.by_rank[self._rank.index]):
                        self._step(step)

    def _group_of(self, name):
        return {"params": [self.module[name]], **oracle.ADDED_GROUP}

    def _restart(self, start):
        loads = self.start is not None
        if self.groups is not None:
            gradbuf.save_checkpoint(
                self._folder, self.model, self.optimizer, process_group=self.groups.data
            )
        if loads:
            dist.barrier()
        self.start, self.groups = start, _groups(start.ranks, self._history.has_experts)
        self.model = self.optimizer = None
        if self.groups is None:
            return
        self.module = _Linear()
        for name, dtype in self._history.dtypes.items():
            values = oracle.initial(name, self._rank.index % oracle.EXPERTS) + loads
            self.module[name] = nn.Parameter(
                values.to(self._rank.device, dtype), name not in self._frozen
            )
        for action in start.order:
            if action == "wrap":
                self._wrap(start.wrapping)
            elif action == "build":
                self._build(start)
            elif loads:
                gradbuf.load_checkpoint(
                    self._folder, self.module, self.optimizer, process_group=self.groups.data
                )

    def _wrap(self, wrapping):
        # The simulator's wait() blocks, so two groups' 16-bit sums would wait for each other.
        blocks = self._history.has_experts and self._rank.device.type == "sim"
        self.model = gradbuf.DistributedDataParallel(
            self.module,
            bucket_cap_mb=wrapping.bucket_mb,
            wire_dtype=torch.float32 if blocks else wrapping.wire,
            parallel_groups=self.groups,
            direct_grad_params=self._history.direct,
            expert_params=["expert"] if self._history.has_experts else [],
            shard_grads=self.start.shard_grads and not blocks,
        )
        if wrapping.comm_hook and not self.start.shard_grads:
            self.model.register_comm_hook(self.groups.data, default_hooks.allreduce_hook)

    def _build(self, start):
        history = self._history
        first = [param for name, param in self.module.items() if name not in history.left_out]
        groups = [{"params": first}, *map(self._group_of, self._added)]
        dynamic = gradbuf.optim.DynamicLossScale(**oracle.DYNAMIC)
        options = {
            "loss_scale": dynamic if history.loss_scale == "dynamic" else history.loss_scale,
            "max_grad_norm": history.max_grad_norm,
            "unused_as_zero": history.unused_as_zero,
            "shard": start.shard,
            "overlap_gather": start.overlap,
        }
        if start.optimizer == "adamw":
            options["moments_dtype"] = start.moments
            self.optimizer = gradbuf.optim.AdamW(groups, **oracle.ADAMW, **options)
            return
        self.optimizer = oracle.torch_optimizer(start.optimizer)(groups)
        if start.whole_tensors:
            self.optimizer.__class__ = _unknown(type(self.optimizer))
        if self.ours:
            self.optimizer = gradbuf.optim.MixedPrecisionOptimizer(self.optimizer, **options)

    @property
    def ours(self):
        return self.start.optimizer in OURS

    def _loss(self, microbatch, direct, fails=False):
        device = self._rank.device
        start = torch.zeros((), device=device, requires_grad=True)
        slopes = {
            n: oracle.slope(n, microbatch, self.start.ranks).to(device) for n in microbatch.names
        }
        loss = self.model(in_backward(start, _fail) if fails else start, slopes, direct)
        return self.optimizer.scale_loss(loss) if self.ours else loss

    def _assign(self, microbatch):
        params = [param for name in microbatch.names if (param := self.module[name]).requires_grad]
        grads = torch.autograd.grad(self._loss(microbatch, ()), params)
        for param, grad in zip(params, grads, strict=True):
            if param.grad is None:
                param.grad = grad
            else:
                param.grad += grad

    def _backward(self, microbatch, fails):
        with contextlib.nullcontext() if microbatch.sync else self.model.no_sync():
            self._loss(microbatch, self._history.direct, fails).backward()
        if microbatch.dropped:
            self.module.zero_grad(set_to_none=False)

    def _edit(self, edit):
        if self.ours:
            self.optimizer.scaler.unscale_(self.optimizer)
        stepped = [param for group in self.optimizer.param_groups for param in group["params"]]
        if edit == "clip":
            nn.utils.clip_grad_norm_(stepped, oracle.CLIP)
        for param in stepped:
            if edit == "halve" and param.grad is not None:
                param.grad.div_(2)

    def _step(self, step):
        index = self._rank.index
        try:
            for microbatch in step.by_rank[index]:
                fails = step.aborted_by == index and microbatch.sync
                self._assign(microbatch) if step.assigns else self._backward(microbatch, fails)
        except MemoryError:
            self.model.abort_step()
        if step.finish:
            self.model.finish_grad_sync()
        if step.edit:
            self._edit(step.edit)
        self.norms = self.optimizer.grad_norms() if step.asks_norms else {}
        self.optimizer.step(**({"tokens": step.tokens[index]} if step.tokens else {}))
        if step.zeroing == "buffer":
            self.model.zero_grad_buffer()
        else:
            self.optimizer.zero_grad(set_to_none=step.zeroing == "none")
            self.module.zero_grad(set_to_none=step.zeroing == "none")


def _assert_near(name, ours, theirs, rounding=0.0, slack=0.0):
    """The gradients are equal, so only the optimizers' fp32 arithmetic differs.

    `slack` is for the elements whose bf16 moments that arithmetic may have rounded the other way.
    """
    theirs = theirs.detach().float().cpu()
    allowed = 1e-5 + (1e-5 + rounding) * theirs.abs() + torch.as_tensor(slack).cpu()
    error = (ours.detach().float().cpu() - theirs).abs()
    assert (error <= allowed).all(), f"{name} is off by {error.max()}"


def _check(rank, run, expected, event):
    for name, param in run.module.items():
        rounding = torch.finfo(param.dtype).eps / 2 if run.ours else 0
        weight = expected.weight(name, rank.index)
        _assert_near(name, param, weight, rounding, expected.moments.slack[weight])
    if run.ours:
        assert run.optimizer.scaler.get_scale() == expected.scale
    if run.ours and isinstance(event, Step):
        assert run.optimizer.step_skipped == expected.skipped
        if not expected.skipped:
            _assert_near("the norm", run.optimizer.grad_norm, expected.norm)
        for name, param in run.module.items():
            if param in run.norms:
                norm = expected.norms.get(expected.weight(name, rank.index), torch.zeros(()))
                if norm.isfinite():
                    _assert_near(f"the norm of {name}", run.norms[param], norm)
                else:
                    assert not run.norms[param].isfinite(), name


def _check_at_end(rank, run, expected):
    names = {param: name for name, param in run.module.items()}
    stepped = [names[param] for group in run.optimizer.param_groups for param in group["params"]]
    for name, master in zip(stepped, masters_of(run.optimizer), strict=True) if run.ours else ():
        weight = expected.weight(name, rank.index)
        _assert_near(f"the master of {name}", master, weight, slack=expected.moments.slack[weight])
    shared = torch.cat([p.detach().float().flatten() for p, n in names.items() if n != "expert"])
    copies = [torch.empty_like(shared) for _ in range(run.start.ranks)]
    dist.all_gather(copies, shared, group=run.groups.data)
    assert all(torch.equal(copy, shared) for copy in copies), "the replicas differ"


def live_through(rank, seed, folder):
    history = draw(seed)
    run = _Run(rank, history, folder / str(seed))
    # The simulator computes as the CPU does, and is slower.
    expected = oracle.Oracle(history, rank.device if rank.device.type == "cuda" else "cpu")
    number = 0
    try:
        # torch's join() resets the filters, so the warnings are looked at afterwards.
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for number, event in enumerate(history.events):  # noqa: B007
                run.follow(event)
                expected.follow(event)
                # Every other history runs without the host's waits between its steps.
                if run.groups is not None and (seed % 2 or event is history.events[-1]):
                    _check(rank, run, expected, event)
            if run.groups is not None:
                _check_at_end(rank, run, expected)
        ours = [text for warning in said if (text := str(warning.message)).startswith("gradbuf")]
        assert all(re.search("aborted this step|has skipped", text) for text in ours), ours
    except Exception as error:
        raise AssertionError(f"history {seed}, event {number}: {error}") from error
