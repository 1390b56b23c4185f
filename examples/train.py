"""Trains one GPT with gradweld and its twin with DDP and fused AdamW, on the same batches.

torchrun --standalone --nproc-per-node 2 examples/train.py [--text FILE]
"""

import argparse
import copy
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

import gradweld
from gpt import GPT, reference_text, windows_of

CONTEXT, BATCH = 64, 4
MAX_TEXT_BYTES = 256 << 20


class Run:
    """One model in training, and its record."""

    def __init__(self, name: str, model: nn.Module, update: Callable[[], object]) -> None:
        self.name, self._model, self._update = name, model, update
        self.records: list[tuple[float, float, float]] = []  # Loss, update time and step time.
        # The update is all that follows the last gradient. DDP hides what it can before that.
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_gradient(self, _: Tensor) -> None:
        self._last_gradient = time.perf_counter()

    def step(self, batch: Tensor) -> float:
        self._model.zero_grad()
        dist.barrier()
        start = time.perf_counter()
        loss = self._model(batch)
        loss.backward()
        self._update()
        end = time.perf_counter()
        self.records.append((loss.item(), end - self._last_gradient, end - start))
        return self.records[-1][0]

    def summary(self) -> tuple[float, float, float]:
        records = torch.tensor(self.records)
        loss, milliseconds = records[-10:, 0].mean(), 1e3 * records[:, 1:]
        dist.all_reduce(loss)
        dist.all_reduce(milliseconds, dist.ReduceOp.MIN)  # The last rank to arrive waits for none.
        update, step = milliseconds.median(0).values.tolist()
        return loss.item() / dist.get_world_size(), update, step


def with_gradweld(model: nn.Module) -> Run:
    optimizer = gradweld.optim.AdamW(model.parameters(), max_grad_norm=1.0, data_parallel=True)
    return Run("gradweld", model, optimizer.step)


def with_ddp(model: nn.Module) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def update() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return Run("DDP + fused AdamW", nn.parallel.DistributedDataParallel(model), update)


def read_text(name: str) -> bytes:
    try:
        with Path(name).expanduser().open("rb") as file:
            text = file.read(MAX_TEXT_BYTES)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    if len(text) <= CONTEXT:
        raise argparse.ArgumentTypeError(f"{name} must hold more than {CONTEXT} bytes")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", type=read_text, help="by default, Python's language reference")
    parser.add_argument("--steps", type=positive, default=200)
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    args = parser.parse_args()
    text = args.text or reference_text().encode()
    windows = windows_of(text, CONTEXT + 1, stride=1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    model = GPT(CONTEXT)
    runs = with_gradweld(copy.deepcopy(model)), with_ddp(model)

    with tqdm(range(args.steps), desc="training", unit="step", disable=rank != 0) as progress:
        for _ in progress:
            batch = windows[torch.randint(len(windows), (BATCH,))].long()
            losses = [run.step(batch) for run in runs]
            progress.set_postfix(loss=f"{losses[0]:.3f}", refresh=False)

    summaries = [run.summary() for run in runs]
    if rank == 0:
        size = sum(p.numel() for p in model.parameters())
        print(f"\n{size / 1e6:.1f} M parameters, {ranks} ranks, {len(text):,} bytes of text\n")
        print(f"{'':20}{'final loss':>12}{'update, ms':>12}{'whole step, ms':>16}")
        for run, (loss, update, step) in zip(runs, summaries, strict=True):
            print(f"{run.name:20}{loss:12.4f}{update:12.1f}{step:16.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
