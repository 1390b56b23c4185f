"""Hosts on one machine: network namespaces, each with a shaped link to one switch. Needs root."""

import contextlib
import dataclasses
import os
import subprocess
from collections.abc import Iterator

INTERFACE = "cable"
_SHAPING = "root tbf rate 500mbit burst 256kb latency 50ms"


@dataclasses.dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    interface: str = "lo"
    enter: tuple[str, ...] = ()  # Goes before a command.


@contextlib.contextmanager
def network(count: int) -> Iterator[list[Host]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    switch, *names = (f"gradweld-{os.getpid()}-{i}" for i in range(count + 1))
    with contextlib.ExitStack() as stack:
        for name in (switch, *names):
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {switch} link add name switch up type bridge")
        hosts = []
        for i, name in enumerate(names, 1):
            run(f"ip -n {switch} link add port{i} type veth peer name {INTERFACE} netns {name}")
            run(f"ip -n {switch} link set port{i} master switch up")
            run(f"ip -n {name} address add 198.18.0.{i}/24 dev {INTERFACE}")
            run(f"ip -n {name} link set {INTERFACE} up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev {INTERFACE} {_SHAPING}")
            run(f"tc -n {switch} qdisc add dev port{i} {_SHAPING}")
            hosts.append(Host(f"198.18.0.{i}", INTERFACE, ("ip", "netns", "exec", name)))
        yield hosts
