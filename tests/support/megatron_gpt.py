"""Trains Megatron Core's GPT with its own schedules and optimizers, as its stock loop does."""

import dataclasses
from dataclasses import dataclass, field

import support.megatron_on_cpu  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

from gradbuf.integrations.megatron import DistributedDataParallel

VOCABULARY, LENGTH, BATCH = 64, 8, 2
_sizes = None


class CoreWrapper(distributed.DistributedDataParallel):
    """Core's own, even after install()."""


def split_world(tensor=1, pipeline=1, expert=1, chunks=None, expert_tensor=None):
    global _sizes
    if _sizes != (sizes := (tensor, pipeline, expert, chunks, expert_tensor)):
        parallel_state.destroy_model_parallel()
        # It leaves dozens of groups behind, and each has a thread that polls.
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
        parallel_state.initialize_model_parallel(
            tensor,
            pipeline,
            chunks,
            expert_model_parallel_size=expert,
            expert_tensor_parallel_size=expert_tensor,
        )
        _sizes = sizes


def ddp_config(**options):
    usual = {"grad_reduce_in_fp32": True, "bucket_size": 3000, "check_for_nan_in_grad": True}
    return distributed.DistributedDataParallelConfig(**usual | options)


def model_config(dtype=torch.float32, **options):
    usual = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "gradient_accumulation_fusion": False,
        "deallocate_pipeline_outputs": True,
    }
    return TransformerConfig(**usual | options)


@dataclass
class Recipe:
    dtype: torch.dtype = torch.float32
    ddp: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)
    microbatches: int = 2
    # These two are --align-grad-reduce and binding no_sync_func.
    align: bool = False
    no_sync: bool = True


def _gpt(config, chunk):
    chunks = config.virtual_pipeline_model_parallel_size
    where = {"ignore_virtual": False, "vp_stage": chunk} if chunks else {}
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(**where),
        post_process=parallel_state.is_pipeline_last_stage(**where),
        share_embeddings_and_output_weights=True,
        vp_stage=chunk if chunks else None,
    )
    model.model_type = ModelType.encoder_or_decoder
    return model if config.params_dtype == torch.float32 else Float16Module(config, model)


class Run:
    def __init__(self, wrapper, recipe):
        self.recipe = recipe
        self.config = config = model_config(recipe.dtype, **recipe.model)
        split_world(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            config.expert_model_parallel_size,
            config.virtual_pipeline_model_parallel_size,
            config.expert_tensor_parallel_size,
        )
        torch.manual_seed(0)
        self.ddp = ddp = ddp_config(**recipe.ddp)
        self.chunks = [
            wrapper(config=config, ddp_config=ddp, module=_gpt(config, i), disable_bucketing=i > 0)
            for i in range(config.virtual_pipeline_model_parallel_size or 1)
        ]
        for chunk in self.chunks:
            chunk.broadcast_params()
        shared = {name: getattr(config, name) for name in ("bf16", "fp16", "params_dtype")}
        shared["use_distributed_optimizer"] = ddp.use_distributed_optimizer
        shared["overlap_param_gather"] = ddp.overlap_param_gather
        usual = {"lr": 0.01, "clip_grad": 1.0, "initial_loss_scale": 2.0**10}
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(**shared | usual | recipe.optimizer), self.chunks
        )
        self._bind()

    def _bind(self):
        def each(name):
            methods = [getattr(chunk, name) for chunk in self.chunks]
            return methods if len(methods) > 1 else methods[0]

        config = self.config
        config.grad_scale_func = self.optimizer.scale_loss
        config.finalize_model_grads_func = distributed.finalize_model_grads
        if self.ddp.overlap_grad_reduce:
            config.no_sync_func = each("no_sync") if self.recipe.no_sync else None
            config.grad_sync_func = each("start_grad_sync") if self.recipe.align else None
        if self.ddp.align_param_gather:
            config.param_sync_func = each("start_param_sync")

    def _batches(self, step):
        rank = parallel_state.get_data_parallel_rank()
        generator = torch.Generator().manual_seed(100 * step + rank)
        for _ in range(self.recipe.microbatches):
            # Each token follows from the one before, so there is something to learn.
            first = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
            yield (first + torch.arange(LENGTH + 1)) % 16, LENGTH - rank

    def _forward(self, batches, model):
        tokens, counted = next(batches)
        positions = torch.arange(LENGTH).expand(BATCH, LENGTH)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)

        def loss_of(losses):
            total, count = losses[:, :counted].float().sum(), torch.tensor(BATCH * counted)
            report = {"loss": float(total.detach() / count)}
            return total, count.int(), report

        return model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous()), loss_of

    def forward_backward(self, step, forward_only=False):
        batches = [self._batches(step) for _ in self.chunks]
        reports = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=batches if len(batches) > 1 else batches[0],
            model=self.chunks,
            num_microbatches=self.recipe.microbatches,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
            forward_only=forward_only,
        )
        return [report["loss"] for report in reports]

    def step(self, step):
        """Returns the microbatches' losses, on the last stage, and then the norm or -1."""
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = self.forward_backward(step)
        stepped, norm, _ = self.optimizer.step()
        return [*losses, float(norm) if stepped else -1.0]

    def train(self, steps, first=0):
        return torch.tensor([self.step(step) for step in range(first, first + steps)])

    def weights(self):
        for chunk in self.chunks if self.ddp.overlap_param_gather else ():
            chunk.start_param_sync(force_sync=True)
        return torch.cat(
            [p.detach().float().flatten() for c in self.chunks for p in c.parameters()]
        )


def both(recipe, steps=4, theirs=None):
    """Trains under gradbuf's wrapper and under Core's, whose recipe `theirs` may change."""
    results = []
    for wrapper, changes in ((DistributedDataParallel, {}), (CoreWrapper, theirs or {})):
        run = Run(wrapper, dataclasses.replace(recipe, **changes))
        results.append((run, run.train(steps), run.weights()))
    return results
