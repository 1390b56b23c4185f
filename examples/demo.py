"""Starts a coordinator and two workers, runs train.py on two ranks through them, and stops them."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import train

GRADWELD = str(Path(sys.executable).with_name("gradweld"))


@contextlib.contextmanager
def running(*command: str, stdout: int | None = None) -> Iterator["subprocess.Popen[str]"]:
    # In a session of its own, so that Ctrl-C reaches only this script, which stops all in order.
    # setpriv stops it even if this script is killed.
    command = ("setpriv", "--pdeathsig=TERM", *command)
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
    args = train.make_parser(__doc__).parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    os.environ.update(GRADWELD_TOKEN=secrets.token_hex(), GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(min(threads, 8)))

    up = (GRADWELD, "up", "--workers=2", "--listen=127.0.0.1:0", "--log-level=warning")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [sys.executable, train.__file__, f"--steps={args.steps}"]
        command.append(f"--init-method=file://{folder}/store")
        if args.text:
            (folder / "text").write_bytes(args.text)
            command.append(f"--text={folder}/text")
        cluster = stack.enter_context(running(*up, stdout=subprocess.PIPE))
        os.environ.update(GRADWELD_ADDRESS=await_address(cluster), WORLD_SIZE="2")
        trainers = [stack.enter_context(running("env", f"RANK={r}", *command)) for r in range(2)]
        for trainer in trainers:  # Both at once, or one would report the other's end.
            stack.callback(trainer.terminate)
        return max(abs(trainer.wait()) for trainer in trainers)


if __name__ == "__main__":
    sys.exit(main())
