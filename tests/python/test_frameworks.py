"""Hugging Face's Trainer, Accelerate and Lightning. The first test downloads distilgpt2."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import gradweld
from processes import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run_example(*arguments):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=280)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_trainer_example_fine_tunes_distilgpt2_and_resumes(tmp_path):
    def history(name, *flags):
        run_example(EXAMPLES / "with_trainer.py", tmp_path / name, "--steps=8", *flags)
        state = json.loads((tmp_path / name / "checkpoint-8/trainer_state.json").read_text())
        return [(entry["loss"], entry["grad_norm"]) for entry in state["log_history"]]

    whole = history("whole")
    assert history("resumed", "--resume", tmp_path / "whole/checkpoint-4") == whole
    losses = [loss for loss, _ in whole]
    assert sum(losses[4:]) < sum(losses[:4])
    for large in [*tmp_path.rglob("*.pt"), *tmp_path.rglob("*.safetensors")]:
        large.unlink()


@pytest.mark.parametrize(
    "command",
    [[*TORCHRUN, EXAMPLES / "with_accelerate.py"], [EXAMPLES / "with_lightning.py", "--devices=2"]],
    ids=["accelerate", "lightning"],
)
def test_an_example_on_two_ranks_learns_and_resumes(command, tmp_path):
    def losses(name, epochs):
        output = run_example(*command, tmp_path / name, f"--epochs={epochs}")
        return re.findall(r"epoch \d: loss (\S+), StepReport", output)

    whole = losses("whole", 2)
    assert losses("parts", 1) + losses("parts", 2) == whole
    assert float(whole[1]) < float(whole[0]) < math.log(256)


def make_trainer(folder, device="cpu", **settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    tokens = torch.randint(50, (44, 8))
    defaults = {
        "learning_rate": 0.02,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.2,
        "max_grad_norm": 0.3,
        "warmup_steps": 2,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": device == "cpu",
    }
    arguments = transformers.TrainingArguments(str(folder), **defaults | settings)
    dataset = StackDataset(input_ids=tokens, labels=tokens)
    return transformers.Trainer(model, arguments, train_dataset=dataset)


def with_and_without(rank, folder, device, settings, options):
    if dist.is_initialized():
        size = str(dist.get_world_size())
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size)
        os.environ.update(LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    results = []
    for attached in (True, False):
        trainer = make_trainer(folder, device, **settings)
        if attached:
            gradweld.hf.attach(trainer, **options)
        trainer.train()
        assert type(trainer.optimizer.optimizer).__module__.startswith("gradweld") == attached
        trainer.args.max_grad_norm /= 4
        trainer.train()
        keys = "loss", "grad_norm", "learning_rate"
        logs = [[entry[key] for key in keys] for entry in trainer.state.log_history[:-1]]
        results.append((torch.tensor(logs).nan_to_num(-1, -1), trainer.model.cpu().state_dict()))
    return results


@pytest.mark.parametrize(
    "settings", [{}, {"max_grad_norm": 0, "optim": "adamw_torch"}, {"optim": "sgd"}], ids=str
)
def test_the_trainer_learns_and_logs_the_same_when_attached(settings, device, tmp_path):
    ((ours, theirs),) = run_ranks(1, with_and_without, tmp_path, device, settings, {})
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_the_trainer_in_float16(optim, tmp_path):
    settings = {"fp16": True, "optim": optim}
    ((ours, theirs),) = run_ranks(1, with_and_without, tmp_path, "cuda", settings, {})
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fp16", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_trainer_with_offload(overlap, fp16, device, tmp_path):
    settings = {"fp16": fp16 and device == "cuda", "gradient_checkpointing": True}
    options = {"offload": True, "overlap": overlap}
    ((ours, theirs),) = run_ranks(1, with_and_without, tmp_path, device, settings, options)
    tolerance = 1e-2 if fp16 else 1e-4
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def resume_offloaded(rank, folder, device):
    results = []
    for checkpoint in (None, str(folder / "checkpoint-4")):
        trainer = make_trainer(folder, device, save_strategy="steps", save_steps=4)
        gradweld.hf.attach(trainer, offload=True, overlap=True)
        trainer.train(checkpoint)
        results.append(trainer.model.cpu().state_dict())
    return results


def test_the_trainer_resumes_offloaded_state(device, tmp_path):
    torch.testing.assert_close(*run_ranks(1, resume_offloaded, tmp_path, device)[0])


@pytest.mark.parametrize(
    ("data_parallel", "overlap"), [(False, False), (True, False), (True, True)]
)
def test_the_trainer_on_two_ranks(data_parallel, overlap, tmp_path):
    options = {"data_parallel": data_parallel, "overlap": overlap}
    for ours, theirs in run_ranks(2, with_and_without, tmp_path, "cpu", {}, options):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def attach_wrongly(rank, folder):
    with pytest.raises(ValueError, match="Adafactor"):
        gradweld.hf.attach(make_trainer(folder, optim="adafactor"))
    trainer = make_trainer(folder)
    trainer.create_optimizer()
    with pytest.raises(ValueError, match="already has an optimizer"):
        gradweld.hf.attach(trainer)
    gradweld.hf.attach(trainer := make_trainer(folder))
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    with pytest.raises(TypeError, match="of its own"):
        trainer.train()


def test_a_trainer_that_would_learn_differently_is_refused(tmp_path):
    run_ranks(1, attach_wrongly, tmp_path)


def overflowing_batches():
    batches = torch.randn(8, 4, 3, generator=torch.Generator().manual_seed(1))
    batches[2, 0, 0] = math.inf
    return batches


def accelerated(rank, device):
    from accelerate import Accelerator

    results = []
    for library in (gradweld.optim, torch.optim):
        accelerator = Accelerator(cpu=device == "cpu")
        accelerator.scaler = torch.amp.GradScaler(device)  # It makes none of its own for a CPU.
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        optimizer = library.AdamW(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
        for batch in overflowing_batches():
            accelerator.backward(model(batch.to(device)).square().mean())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        results.append((model.cpu().state_dict(), schedule.scheduler.last_epoch))
    return results


def test_accelerate_holds_the_schedule_back_on_an_overflow(device):
    ((ours, theirs),) = run_ranks(1, accelerated, device)
    torch.testing.assert_close(ours, theirs)
    assert ours[1] == 7


def with_lightning(rank, device):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Module(lightning.LightningModule):
        def __init__(self, library):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.library = nn.Linear(3, 2), library

        def training_step(self, batch):
            with torch.autocast(device, enabled=False):
                return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return self.library.AdamW(self.parameters(), 0.1, eps=0.1)

    dist.destroy_process_group()
    results = []
    for library in (gradweld.optim, torch.optim):
        precision = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=2,
            gradient_clip_val=0.1,
            plugins=precision,
            **quiet,
        )
        trainer.fit(module := Module(library), DataLoader(overflowing_batches(), batch_size=None))
        results.append((module.state_dict(), trainer.optimizers[0].state_dict()["state"]))
    return results


def test_lightning_scales_and_clips_for_it(device):
    ((ours, theirs),) = run_ranks(1, with_lightning, device)
    torch.testing.assert_close(ours, theirs)
    assert ours[1][0]["step"] == 14
