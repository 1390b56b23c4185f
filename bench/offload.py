"""Times whole training steps with offloaded state, beside DeepSpeed ZeRO-2 and FSDP2, on one GPU.

Each system runs in a process of its own, in turn, from the same bf16 weights and tokens.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_WARM_UP_STEPS = 3
_LEAST_FREE_BYTES = 3 << 30
_GIB = 1 << 30


@dataclasses.dataclass(frozen=True)
class Run:
    parameters: int
    card: str
    milliseconds: float
    losses: list[float] = dataclasses.field(repr=False)
    torch_bytes: int  # The most that torch had allocated.
    other_bytes: int  # All else on the card: contexts, buffers and a GPU worker's state.
    host_bytes: int = 0


def _model(options: argparse.Namespace) -> tuple[Any, tuple[int, int]]:
    import torch
    import transformers

    config: Any
    if options.model == "gpt2":
        config = transformers.GPT2Config(n_layer=options.layers or 36, n_embd=1280, n_head=20)
        batch = 8, 1024
    else:
        config = transformers.LlamaConfig(num_hidden_layers=options.layers or 32)
        batch = 1, 2048
    config.use_cache = False
    factory: Any = transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        return factory.from_config(config, dtype=torch.bfloat16), batch


def _train(options: argparse.Namespace) -> Run:
    import torch

    from offload_systems import SYSTEMS

    if options.gpu_gb:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(options.gpu_gb * 1e9 / total)
    torch.manual_seed(0)
    model, batch = _model(options)
    parameters = sum(p.numel() for p in model.parameters())
    # Skewed tokens leave something to learn, so the loss curve says something.
    shape = _WARM_UP_STEPS + options.steps, *batch
    batches = (torch.rand(shape, device="cuda") ** 8 * model.config.vocab_size).long()
    step = SYSTEMS[options.child][0](model.train())
    torch.manual_seed(1)
    torch.cuda.reset_peak_memory_stats()
    losses, ends = [], []
    for tokens in batches:
        losses.append(step(tokens))
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    # From the end of one step() to that of the next, so work in the background is counted.
    periods = [b - a for a, b in itertools.pairwise(ends[_WARM_UP_STEPS - 1 :])]
    free, total = torch.cuda.mem_get_info()
    return Run(
        parameters,
        torch.cuda.get_device_name(),
        1e3 * statistics.median(periods),
        [float(loss) for loss in losses],
        torch.cuda.max_memory_allocated(),
        total - free - torch.cuda.memory_reserved(),
    )


@contextlib.contextmanager
def _daemons(program: str, device: str | None) -> Iterator[dict[str, str]]:
    if device is None:
        yield {}
        return
    command = [program, "up", "--listen", "127.0.0.1:0", "--device", device, "--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            ready = next(line for line in up.stdout or () if line.startswith("ready"))
            yield {"GRADWELD_ADDRESS": ready.strip().rpartition("=")[2]}
        finally:
            up.terminate()


def _run(system: str, device: str | None, program: str) -> Run | str:
    """Host memory is the fall in what is available, which counts daemons and pinned pages too."""
    least = before = psutil.virtual_memory().available
    with _daemons(program, device) as environment, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *sys.argv, "--child", system]
        with subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | environment
        ) as child:
            while child.poll() is None:
                least = min(least, psutil.virtual_memory().available)
                if least < _LEAST_FREE_BYTES:
                    child.kill()
                    return f"stopped at {(before - least) / _GIB:.1f} GiB of host memory"
                time.sleep(0.05)
        log.seek(0)
        lines = log.read().splitlines()
    found = [json.loads(line) for line in lines if line.startswith('{"parameters"')]
    if child.returncode or not found:
        return "failed:\n" + "\n".join(lines[-15:])
    return dataclasses.replace(Run(**found[0]), host_bytes=before - least)


def _report(results: dict[str, list[Run]]) -> None:
    """A peer is judged by its best round, and gradweld by its median."""
    first = next(iter(results.values()))[0]
    print(f"\n{first.parameters / 1e6:.0f}M parameters on {first.card}\n")
    print("| System | Step, ms | Against DeepSpeed | GPU: torch + other, GiB | Host, GiB | Loss |")
    print("|---|---|---|---|---|---|")
    peer = min(results.get("deepspeed", []), key=lambda run: run.milliseconds, default=None)
    for system, runs in results.items():
        pick = min if system in ("deepspeed", "fsdp2") else statistics.median
        step, run = pick([each.milliseconds for each in runs]), runs[0]
        loss = f"{run.losses[0]:.3f} to {run.losses[-1]:.3f}"
        if peer and system not in ("deepspeed", "compute"):
            gap = max(abs(a - b) for a, b in zip(run.losses, peer.losses, strict=True))
            loss += f", within {gap:.4f}"
        print(
            f"| {system} | {step:.0f} | {f'{peer.milliseconds / step:.2f}x' if peer else ''} "
            f"| {run.torch_bytes / _GIB:.2f} + {run.other_bytes / _GIB:.2f} "
            f"| {run.host_bytes / _GIB:.1f} | {loss} |"
        )


def main() -> None:
    from offload_systems import SYSTEMS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["gpt2", "llama"], help="GPT-2 774M, or Llama 2's 6.7B")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--gpu-gb", type=float, help="the most that torch may allocate")
    parser.add_argument("--program", default=str(Path(sys.executable).with_name("gradweld")))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print("\n" + json.dumps(dataclasses.asdict(_train(options))), flush=True)
        return
    results: dict[str, list[Run]] = {}
    for _, system in itertools.product(range(options.rounds), options.systems):
        run = _run(system, SYSTEMS[system][1], options.program)
        print(system, run, flush=True)
        if isinstance(run, Run):
            results.setdefault(system, []).append(run)
    if results:
        _report(results)


if __name__ == "__main__":
    main()
