"""Fine-tunes distilgpt2 with the transformers Trainer on gradbuf, fully or with LoRA.

    torchrun --standalone --nproc-per-node 2 examples/finetune_gpt2.py [--lora] [--text FILE]

Either way the activations are checkpointed reentrantly, and the optimizer's state is sharded.
--lora needs the peft package.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data import topics

import torch
import transformers

import gradbuf
from gradbuf.integrations.transformers import Trainer  # in place of transformers'

HELD_OUT = 8


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    parser.add_argument("--lora", action="store_true", help="train low-rank adapters only")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=128, help="tokens in a passage")
    parser.add_argument("--batch", type=int, default=4, help="passages in a rank's microbatch")
    parser.add_argument("--output", default="finetuned", help="a folder for the checkpoints")
    parser.add_argument("--resume", action="store_true", help="from the last one in --output")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.batch, arguments.length - 1) < 1:
        parser.error("--steps and --batch must be positive, and --length at least 2")
    return arguments


def read_passages(
    path: Path | None, tokenizer: transformers.PreTrainedTokenizerBase, length: int
) -> list[dict[str, torch.Tensor]]:
    try:
        text = path.read_text("utf-8", "replace") if path else "\n".join(topics.topics.values())
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * HELD_OUT * length:
        sys.exit(f"The text has {len(tokens)} tokens, and training needs {2 * HELD_OUT * length}.")
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]


def main(argv: list[str] | None = None) -> tuple[float, float]:
    arguments = parse(argv)
    on_gpu = torch.cuda.is_available()
    settings = transformers.TrainingArguments(
        output_dir=arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,
        activation_checkpointing_kwargs={"use_reentrant": True},
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(),
        logging_steps=max(arguments.steps // 10, 1),
        save_steps=50,
        save_total_limit=1,
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    passages = read_passages(arguments.text, tokenizer, arguments.length)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    if arguments.lora:
        import peft

        # A reentrant checkpoint gives no gradients unless its input asks for one.
        model.enable_input_require_grads()
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32))

    rate = 1e-3 if arguments.lora else 1e-4
    trainer = Trainer(
        model,
        settings,
        data_collator=transformers.default_data_collator,
        train_dataset=passages[HELD_OUT:],
        eval_dataset=passages[:HELD_OUT],
        processing_class=tokenizer,
        # Without this line the Trainer uses torch's AdamW, which works too.
        optimizer_cls_and_kwargs=(gradbuf.optim.AdamW, {"lr": rate, "shard": True}),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=arguments.resume)
    after = trainer.evaluate()["eval_loss"]
    trainer.accelerator.print(trainer.model_wrapped.report())
    trainer.accelerator.print(f"Held-out loss: {before:.3f} before, {after:.3f} after.")
    trainer.accelerator.wait_for_everyone()
    return before, after


if __name__ == "__main__":
    main()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
