"""What is timed."""

import dataclasses
import math
from collections.abc import Callable

Shape = tuple[int, ...]


def gpt2(layers: int, width: int) -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    norm: list[Shape] = [(width,), (width,)]
    layer = norm + linear(1, 3) + linear(1, 1) + norm + linear(1, 4) + linear(4, 1)
    return [(50257, width), (1024, width), *layer * layers, *norm]


MODELS: dict[str, Callable[[], list[Shape]]] = {
    "gpt2-124m": lambda: gpt2(12, 768),
    "gpt2-1.5b": lambda: gpt2(48, 1600),
    # 2,000 vectors of 64 to 8,191 elements, 8.3 million in all.
    "small": lambda: [(64 + i * 5023 % 8128,) for i in range(2000)],
    # A few small layers, where fixed costs are all that there is to time.
    "tiny": lambda: [(64, 64), (64,)] * 4,
}


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    mode: str  # "plain", "clipping", or "mixed": bf16 with a master copy, and clipping.
    device: str = "cpu"
    ranks: int = 1
    deployment: str = "embedded"  # Or "daemons", or "tcp": embedded, over TCP.

    @property
    def name(self) -> str:
        ranks = f"-{self.ranks}-ranks-{self.deployment}" if self.ranks > 1 else ""
        return f"{self.device}{ranks}/{self.model}/{self.mode}"

    @property
    def elements(self) -> int:
        return sum(map(math.prod, MODELS[self.model]()))


_MODES = ("plain", "clipping", "mixed")

CASES = [
    *(Case("gpt2-124m", "clipping", ranks=2, deployment=d) for d in ("embedded", "daemons", "tcp")),
    Case("gpt2-124m", "clipping", ranks=4),
    Case("gpt2-124m", "plain", ranks=2),
    Case("small", "clipping", ranks=2),
    Case("tiny", "clipping", ranks=2),
    Case("tiny", "clipping", ranks=2, deployment="daemons"),
    *(Case("gpt2-124m", mode) for mode in _MODES),
    Case("small", "clipping"),
    Case("tiny", "clipping"),
    *(Case("gpt2-1.5b", mode, "cuda") for mode in _MODES),
    Case("gpt2-124m", "clipping", "cuda"),
    Case("small", "clipping", "cuda"),
    Case("tiny", "clipping", "cuda"),
    Case("gpt2-124m", "clipping", "cuda", ranks=2),
    Case("small", "clipping", "cuda", ranks=2),
]
