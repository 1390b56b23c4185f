"""Runs PyTorch's installed distributed_test on Gloo and on gradweld, and compares the outcomes.

    python tests/python/torch_suite.py [--ranks 3] [WORD ...]

Many of its tests run only on a backend called "gloo", so gradweld also runs under that name.
"""

import argparse
import collections
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CONTENDERS = ("gloo", "gradweld", "gradweld as gloo")

if contender := os.environ.get("SUITE_CONTENDER"):
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import DistTestCases

    import gradweld  # noqa: F401

    for feature in ("ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add("gradweld")
    if contender == "gradweld as gloo":
        dist.Backend._plugins["GLOO"] = dist.Backend._plugins["GRADWELD"]

    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(Rank)

    class Rank(multiprocessing.get_context("forkserver").Process):
        """Forked from a process that has done the slow imports, but with this one's environment."""

        def start(self):
            self.environment = dict(os.environ)
            super().start()

        def run(self):
            os.environ.update(self.environment)
            super().run()


def run_tests(words, report):
    multiprocessing.set_forkserver_preload(["torch_suite", "torch._dynamo"])
    outcomes = {}
    for test in unittest.defaultTestLoader.loadTestsFromTestCase(Suite):
        name = test._testMethodName
        if any(word in name for word in words or [""]):
            result = unittest.TestResult()
            unittest.TestSuite([test]).run(result)
            problems = [text for _, text in result.errors + result.failures]
            outcomes[name] = "failed" if problems else "skipped" if result.skipped else "passed"
            print(f"SUITE {name} {outcomes[name]}", *problems, sep="\n", flush=True)
    Path(report).write_text(json.dumps(outcomes))


def outcomes_on(contender, ranks=3, words=(), log=subprocess.DEVNULL):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "SUITE_CONTENDER": contender,
            "BACKEND": contender.split()[-1],
            "WORLD_SIZE": str(ranks),
            "TEMP_DIR": folder,
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
        }
        script = f"import torch_suite; torch_suite.run_tests({list(words)!r}, 'report')"
        subprocess.run(
            [sys.executable, "-c", script],
            env=environment,
            cwd=folder,
            stdout=log,
            stderr=log,
            check=True,
        )
        return json.loads(Path(folder, "report").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run the tests whose names contain any of these")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--on", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--log", type=argparse.FileType("w"), default=subprocess.DEVNULL)
    args = parser.parse_args()
    for name in args.on:
        outcomes = outcomes_on(name, args.ranks, args.words, args.log)
        counts = collections.Counter(outcomes.values())
        print(f"{name}:", ", ".join(f"{counts[k]} {k}" for k in ("passed", "failed", "skipped")))
        for test in (test for test, outcome in outcomes.items() if outcome == "failed"):
            print("  failed:", test, flush=True)


if __name__ == "__main__":
    main()
