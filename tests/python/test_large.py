import numpy
import psutil
import pytest
import torch

import gradweld


@pytest.mark.parametrize(
    ("device", "way"),
    [
        ("cpu", "plain"),
        *(
            pytest.param("cuda", w, marks=pytest.mark.gpu)
            for w in ("plain", "offload", "overlap", "ipc")
        ),
    ],
)
def test_a_tensor_of_more_than_two_to_the_31_elements(device, way, cluster, monkeypatch):
    count = 2**31 + 4099
    if device == "cpu" and psutil.virtual_memory().available < 5 * count:
        pytest.skip("needs 10 GiB of free memory")
    monkeypatch.setenv("GRADWELD_THREADS", "1")  # So that one slice is that long.
    # NumPy's zeros take no memory until they are written.
    weight, gradient = (torch.from_numpy(numpy.zeros(count, "float32")).to(device) for _ in "wg")
    places = [0, 2**31 - 1, 2**31, count - 1]
    gradient[places] = 2.0
    weight.grad = gradient
    if way == "ipc":
        cluster.add_workers(1, "--device", device)
        monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)
    offload = way in ("offload", "overlap")
    optimizer = gradweld.optim.SGD([weight], lr=1.0, max_grad_norm=1.0, offload=offload)
    optimizer.attach(torch.nn.Module(), overlap=way == "overlap")
    optimizer.step()
    assert optimizer.last_step.grad_norm == 4
    assert weight[places].tolist() == pytest.approx([-0.5] * 4)
    assert weight.sum().item() == pytest.approx(-2)
