"""A model that transformers splits by its own plan trains as the unsplit one does under torch."""

import pytest
import torch
from support.placed_model import MAX_NORM, MODES, mesh_of, whole
from support.ranks import on_ranks
from torch.distributed.tensor import DTensor

import gradbuf

POOL = "huggingface"
pytestmark = pytest.mark.cpu_only


@on_ranks(2)
@pytest.mark.parametrize(("family", "mode"), [("Qwen3", "shard_grads"), ("Phi3", "sharded")])
def test_a_language_model(rank, tmp_path, family, mode):
    """Qwen3 sums its norms' gradients in a hook of its own. Phi3 has fused weights."""
    import transformers
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32, pad_token_id=None, eos_token_id=1, **sizes, **heads
    )
    twin = transformers.AutoModelForCausalLM.from_config(config)
    mesh = mesh_of(dp=1, tp=2)
    if rank.index == 0:
        twin.save_pretrained(tmp_path)
    torch.distributed.barrier()
    if family == "Qwen3":
        # As docs/parallel.md has it for a model with replicas.
        net = type(twin).from_pretrained(tmp_path)
        apply_tensor_parallelism(net, mesh["tp"], net._expand_parallel_plan(net.tp_plan))
    else:
        net = type(twin).from_pretrained(tmp_path, distributed_config={"tp_size": 2})
    assert isinstance(net.model.layers[0].mlp.down_proj.weight, DTensor)
    options, make_optimizer = MODES[mode]
    model = gradbuf.DistributedDataParallel(net, device_mesh=mesh["dp"], **options)
    optimizer, stock = make_optimizer(model.parameters()), MODES["stock"][1](twin.parameters())
    for _ in range(2):
        for batch in torch.randint(32, (2, 2, 5)):
            for each in (model, twin):
                each(batch, labels=batch).loss.backward()
        optimizer.step()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), MAX_NORM)
        torch.testing.assert_close(optimizer.grad_norm, norm)
        stock.step()
        optimizer.zero_grad()
        stock.zero_grad()
        torch.testing.assert_close(list(map(whole, model.parameters())), list(twin.parameters()))
