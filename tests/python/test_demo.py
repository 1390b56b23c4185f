import re
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = [sys.executable, Path(__file__).parents[2] / "examples/demo.py"]


def test_the_demo_learns_what_ddp_learns():
    run = subprocess.run([*DEMO, "--steps", "25"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "2 workers over shared memory" in run.stderr
    ours, ddp = map(float, re.findall(r"^(?:gradweld|DDP \+ fused AdamW) +(\S+)", run.stdout, re.M))
    assert ours == pytest.approx(ddp, abs=0.01)
    assert ours < 4  # Guessing gives 5.5.


@pytest.mark.parametrize(("content", "text"), [(None, "No such file"), (b"brief", "more than 64")])
def test_the_demo_refuses_text_that_it_cannot_use(content, text, tmp_path):
    if content:
        (tmp_path / "text").write_bytes(content)
    run = subprocess.run([*DEMO, "--text", tmp_path / "text"], capture_output=True, text=True)
    assert run.returncode == 2
    assert text in run.stderr
