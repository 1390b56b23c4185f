"""Trains a small GPT with Accelerate. Run again, it goes on from where it stopped.

    python examples/with_accelerate.py FOLDER [--epochs 2]
    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py FOLDER

It needs accelerate.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import gradweld
from gpt import GPT, reference_text, windows_of

CONTEXT, WINDOWS = 64, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for a checkpoint after each epoch")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = GPT(CONTEXT, layers=2)
    # max_grad_norm takes the place of accelerator.clip_grad_norm_.
    optimizer = gradweld.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=10)
    windows = windows_of(reference_text().encode(), CONTEXT + 1, CONTEXT)[:WINDOWS].long()
    loader = DataLoader(TensorDataset(windows), batch_size=8)
    model, prepared, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)

    done = max((int(path.suffix[1:]) for path in args.folder.glob("epoch.*")), default=0)
    if done:
        accelerator.load_state(args.folder / f"epoch.{done}")
    for epoch in range(done + 1, args.epochs + 1):
        for (batch,) in loader:
            with accelerator.accumulate(model):
                loss = model(batch)
                accelerator.backward(loss)
                prepared.step()
                schedule.step()
                prepared.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item()}, {optimizer.last_step}")
        accelerator.save_state(args.folder / f"epoch.{epoch}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
