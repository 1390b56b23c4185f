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


def resnet50() -> list[Shape]:
    def convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(inputs, 4 * width, 1)
        for _ in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, inputs := 4 * width, 1)
    return [*shapes, (1000, inputs), (1000,)]


MODELS: dict[str, Callable[[], list[Shape]]] = {
    "gpt2-124m": lambda: gpt2(12, 768),
    "gpt2-1.5b": lambda: gpt2(48, 1600),
    "resnet-50": resnet50,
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
    form: str = ""  # Or "channels-last", "float64", or "sharded": DTensors, as under FSDP2.

    @property
    def name(self) -> str:
        ranks = f"-{self.ranks}-ranks-{self.deployment}" if self.ranks > 1 else ""
        return f"{self.device}{ranks}/{self.model}/{self.mode}/{self.form}".rstrip("/")

    @property
    def averages(self) -> bool:
        return self.ranks > 1 and self.form != "sharded"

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
    Case("resnet-50", "clipping", form="channels-last"),
    Case("resnet-50", "clipping", form="float64"),
    Case("gpt2-124m", "clipping", ranks=2, form="sharded"),
    *(Case("gpt2-1.5b", mode, "cuda") for mode in _MODES),
    Case("gpt2-124m", "clipping", "cuda"),
    Case("small", "clipping", "cuda"),
    Case("tiny", "clipping", "cuda"),
    Case("resnet-50", "clipping", "cuda", form="channels-last"),
    *(Case("gpt2-124m", "clipping", "cuda", form=form) for form in ("float64", "sharded")),
    Case("gpt2-124m", "clipping", "cuda", ranks=2),
    Case("small", "clipping", "cuda", ranks=2),
]
