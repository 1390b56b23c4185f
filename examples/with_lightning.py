"""Trains a small GPT with Lightning. Run again, it goes on from where it stopped.

    python examples/with_lightning.py FOLDER [--epochs 2] [--devices 2]

It needs lightning.
"""

import argparse
from pathlib import Path

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import gradweld
from gpt import GPT, reference_text, windows_of

CONTEXT, WINDOWS = 64, 128


class Writer(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = GPT(CONTEXT, layers=2)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss: Tensor = self.model(batch[0])
        self.loss = loss.detach()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # max_grad_norm takes the place of the Trainer's gradient_clip_val.
        self.optimizer = gradweld.optim.AdamW(self.parameters(), max_grad_norm=1.0)
        return self.optimizer

    def on_train_epoch_end(self) -> None:
        epoch = self.current_epoch + 1
        self.print(f"epoch {epoch}: loss {self.loss.item()}, {self.optimizer.last_step}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    windows = windows_of(reference_text().encode(), CONTEXT + 1, CONTEXT)[:WINDOWS].long()
    loader = DataLoader(TensorDataset(windows), batch_size=8)
    trainer = lightning.Trainer(
        max_epochs=args.epochs,
        devices=args.devices,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    checkpoint = args.folder / "last.ckpt"
    trainer.fit(Writer(), loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)


if __name__ == "__main__":
    main()
