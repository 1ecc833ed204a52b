"""TRL's trainers on a tiny GPT-2, with gradbuf or without. Only the ranks import this."""

import os
from unittest import mock

import datasets
import tokenizers
import transformers
import trl

from support import huggingface as hf
from support import huggingface_trainer

datasets.disable_progress_bars()

_WORDS = ["abc", "bad", "cab", "dab", "face", "fed", "bead", "deaf"]
_ROWS = {
    "SFT": [{"text": f"{a} {b}"} for a in _WORDS for b in _WORDS[:3]],
    "DPO": [{"prompt": f"{a} ", "chosen": a, "rejected": b} for a in _WORDS for b in ("ee", "f")],
    # The run is within one epoch. Resumed in a later one, TRL's own draws other prompts.
    "GRPO": [{"prompt": word + letter} for word in _WORDS for letter in "abc"],
}


def _tokenizer():
    vocabulary = {token: n for n, token in enumerate("$?abcdefghijklmnopqrstuvwxyz .,-")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="$", bos_token="$", pad_token="$"
    )


def _vowels(completions, **_):
    return [float(sum(letter in "aeiou" for letter in text)) for text in completions]


def build(method, folder, optimizer=None):
    """`optimizer` is a class and its keywords. Without it, the trainer is TRL's own."""
    hf.forget_state()
    kind, model = getattr(trl, f"{method}Trainer"), huggingface_trainer.gpt2()
    settings = {
        "max_steps": 4,
        "save_steps": 2,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": hf.LR,
        "adam_epsilon": hf.EPS,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    keywords = {"train_dataset": datasets.Dataset.from_list(_ROWS[method])}
    if method == "DPO":
        keywords["ref_model"] = huggingface_trainer.gpt2()
    if method == "GRPO":
        keywords["reward_funcs"] = _vowels
        settings |= {"num_generations": 4, "max_completion_length": 6}
    if optimizer is None:
        settings["ddp_find_unused_parameters"] = True
    else:
        kind = type("Mine", (huggingface_trainer.ours, kind), {})
        keywords["optimizer_cls_and_kwargs"] = optimizer
    arguments = getattr(trl, f"{method}Config")(str(folder), **settings)
    # Under this variable, TRL's constructors send no telemetry.
    with mock.patch.dict(os.environ, CI="1"):
        trainer = kind(model, args=arguments, processing_class=_tokenizer(), **keywords)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
