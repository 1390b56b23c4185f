"""Fine-tunes distilgpt2 on Python's language reference, with Hugging Face's Trainer.

    python examples/with_trainer.py FOLDER [--steps 100] [--resume FOLDER/checkpoint-50]
    torchrun --standalone --nproc-per-node 2 examples/with_trainer.py FOLDER

It needs transformers and accelerate.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradweld
from gpt import reference_text

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="for checkpoints, halfway and at the end")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model).encode(reference_text(), verbose=False)
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    examples = [{"input_ids": window, "labels": window} for window in windows]
    arguments = TrainingArguments(
        args.folder,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        weight_decay=0.01,
        max_grad_norm=1.0,
        logging_steps=1,
        save_steps=0.5,
        use_cpu=not torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(args.model)
    trainer = Trainer(model, arguments, train_dataset=examples)
    # On GPUs with fast links between them, DDP and NCCL are the better way to average.
    gradweld.hf.attach(trainer, data_parallel=arguments.use_cpu)
    trainer.train(resume_from_checkpoint=args.resume)


if __name__ == "__main__":
    main()
