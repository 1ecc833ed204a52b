"""Transformers' models through `python -m gradbuf export`, and into a model on the meta device."""

import argparse

import pytest
import torch
from support.huggingface_ranks import hosted
from support.stepping import assert_identical, masters_of

import gradbuf
from gradbuf._checkpoint import export

pytestmark = pytest.mark.cpu_only
POOL = "huggingface"


@hosted
@pytest.mark.parametrize("masters", [False, True])
def test_from_pretrained_loads_the_exported_file(rank, hf, masters, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    model = gradbuf.DistributedDataParallel(transformers.LlamaForCausalLM(config).bfloat16())
    optimizer = gradbuf.optim.AdamW(model.parameters(), shard=True)
    tokens = torch.arange(8)[None] + rank.index
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    gradbuf.save_checkpoint(tmp_path, model, optimizer)
    expected = masters_of(optimizer) if masters else list(model.parameters())
    out = tmp_path / f"out{rank.index}"
    arguments = argparse.Namespace(folder=tmp_path, file=out / "model.safetensors", masters=masters)
    assert export.run(arguments) == 0
    config.save_pretrained(out)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        out, dtype=expected[0].dtype, output_loading_info=True
    )
    assert not any(info.values()) and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_identical(list(loaded.parameters()), expected)
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config)
    with pytest.warns(RuntimeWarning, match="no values for 'model.rotary_emb.inv_freq'"):
        gradbuf.load_checkpoint(tmp_path, empty)
    assert_identical(list(empty.parameters()), [param.float() for param in model.parameters()])
