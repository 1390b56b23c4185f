"""Real daemons and real ranks."""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

PROGRAM = shutil.which("gradweld", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")

# Ranks are forked from a process that has done the slow imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "gradweld", "pytest"])


def run_program(*arguments, **environment):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        env=os.environ | environment,
    )


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class Daemon(subprocess.Popen):
    def __init__(self, *arguments):
        super().__init__([PROGRAM, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
        line = self.stdout.readline()
        self.address, self.metrics = re.search(r"on (\S+), metrics on ([^\s,]+)", line).groups()
        self.greeting = line

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


class Cluster:
    def __init__(self):
        self.coordinator = Daemon("coordinator", "--listen", "127.0.0.1:0")
        self.address = self.coordinator.address
        self.environment = {"GRADWELD_ADDRESS": self.address}
        self.workers = []

    def add_workers(self, count, *flags):
        for _ in range(count):
            self.workers.append(Daemon("worker", "--coordinator", self.address, *flags))
        return self.environment

    def status(self):
        return json.loads(run_program("status", "--json", **self.environment).stdout)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for daemon in [*self.workers, self.coordinator]:
            daemon.__exit__(*exception)


def _run_rank(rank, world_size, folder, backend, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)
    try:
        result = function(rank, *arguments)
    except BaseException as error:
        traceback.print_exc()
        result = error
    torch.save(result, f"{folder}/{rank}")


def run_ranks(world_size, function, *arguments, environment=None, raises=False, backend="gloo"):
    """What `function(rank, *arguments)` gave on each rank. A rank that was killed gives None."""
    with tempfile.TemporaryDirectory() as folder:
        common = (
            world_size,
            folder,
            backend,
            os.environ | (environment or {}),
            function,
            arguments,
        )
        ranks = [_CONTEXT.Process(target=_run_rank, args=(r, *common)) for r in range(world_size)]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(120)
            codes = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        assert set(codes) <= ({0, -9} if raises else {0}), codes
        results = [
            torch.load(f"{folder}/{rank}", weights_only=False) if code == 0 else None
            for rank, code in enumerate(codes)
        ]
    for result in results:
        if isinstance(result, BaseException) and not raises:
            raise result
    return results
