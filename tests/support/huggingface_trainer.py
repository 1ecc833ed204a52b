"""A tiny GPT-2 under gradbuf's Trainer or the stock one. Only the ranks import this."""

import peft
import tokenizers
import torch
import transformers

import gradbuf
from gradbuf.integrations.transformers import Trainer
from support import huggingface as hf

ours, theirs = Trainer, transformers.Trainer


def gpt2(seed=0, lora=False, dtype=torch.float32, dropout=0.0):
    """Its embedding is tied, and `spare` is a head that is never used."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    if lora:
        model.enable_input_require_grads()
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    model.spare = torch.nn.Linear(8, 2, dtype=dtype)
    return model


def passages(count):
    """They have different numbers of labels, so that token averaging matters."""
    rows = torch.randint(12, (count, 8), generator=torch.Generator().manual_seed(count))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < index % 6, -100)}
        for index, row in enumerate(rows)
    ]


def build(host, folder, kind="stock", model=None, options=None, extra=None, **settings):
    settings = {
        "max_steps": 20,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.7,
        "weight_decay": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        **settings,
    }
    hf.forget_state()
    arguments = transformers.TrainingArguments(str(folder), **settings)
    model = gpt2() if model is None else model
    keywords = {"lr": hf.LR, "eps": hf.EPS, **(options or {})}
    if kind == "stock":
        optimizer = {"optimizer_cls_and_kwargs": (torch.optim.AdamW, keywords)}
    elif kind == "mixed":
        optimizer = {"optimizers": (hf.build_optimizer(kind, model.parameters()), None)}
    else:
        keywords |= {"shard": kind != "whole", "overlap_gather": kind == "overlapped"}
        optimizer = {"optimizer_cls_and_kwargs": (gradbuf.optim.AdamW, keywords)}
    # 44 passages end each epoch with a step of one microbatch.
    data = {"train_dataset": passages(44), "eval_dataset": passages(4)}
    trainer = host(model, arguments, **data, **optimizer, **extra or {})
    trainer.remove_callback(transformers.PrinterCallback)
    if arguments.fp16:
        hf.use_fp16(trainer.accelerator, 1024.0)
    return trainer


def train(trainer, **keywords):
    trainer.train(**keywords)
    return hf.weights(trainer.model)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def save_tiny_pretrained(folder):
    """A model and a tokenizer of single characters, as from_pretrained() reads them."""
    model = gpt2()
    del model.spare
    model.save_pretrained(folder)
    characters = {
        character: index for index, character in enumerate("?abcdefghijklmnopqrstuvwxyz ")
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(characters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
