"""Starts a coordinator and two workers, runs train.py on two ranks through them, and stops them."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import train

GRADWELD = str(Path(sys.executable).with_name("gradweld"))


@contextlib.contextmanager
def running(*command: str, stdout: int | None = None) -> Iterator["subprocess.Popen[str]"]:
    # In a session of its own, so that Ctrl-C reaches only this script, which stops all in order.
    with subprocess.Popen(command, stdout=stdout, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def await_address(cluster: "subprocess.Popen[str]") -> str:
    for line in cluster.stdout or ():
        if line.startswith("ready"):
            return line.partition("=")[2].strip()
        print(line, end="", flush=True)
    sys.exit("the cluster did not start")


def main() -> int:
    train.parse_arguments(__doc__)  # Refuses bad arguments before anything is started.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    os.environ.update(GRADWELD_TOKEN=secrets.token_hex(), GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(min(threads, 8)))

    up = (GRADWELD, "up", "--workers=2", "--listen=127.0.0.1:0", "--log-level=warning")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    with running(*up, stdout=subprocess.PIPE) as cluster:
        os.environ["GRADWELD_ADDRESS"] = await_address(cluster)
        with running(*torchrun, *loopback, train.__file__, *sys.argv[1:]) as trainers:
            return trainers.wait()


if __name__ == "__main__":
    sys.exit(main())
