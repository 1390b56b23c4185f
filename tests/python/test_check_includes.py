import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_includes.py"


@pytest.mark.parametrize(
    ("file", "include", "allowed"),
    [
        ("worker/engine/a.cc", '"common/core/route.h"', True),
        ("worker/engine/a.cc", '"coordinator/jobs/job.h"', False),
        ("common/core/a.h", '"client/client.h"', False),
        ("client/a.cc", '"../worker/service/worker.h"', False),
        ("python/binding/a.cc", '"worker/kernels/kernels.h"', False),
        ("common/rpc/a.cc", '"gradweld/v1/gradweld.grpc.pb.h"', True),
        ("common/core/a.cc", '"gradweld/v1/gradweld.pb.h"', False),
        ("common/transport/a.h", "<boost/asio/io_context.hpp>", False),
    ],
)
def test_the_dependency_table_is_enforced(file, include, allowed, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"#include {include}\n")
    run = subprocess.run([sys.executable, SCRIPT, file], cwd=tmp_path, capture_output=True)
    assert (run.returncode, file.encode() in run.stderr) == (int(not allowed), not allowed)
