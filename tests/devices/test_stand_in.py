"""The stand-in device is as strict as a GPU, and counts what it is asked to do."""

import threading

import pytest
import torch


@pytest.mark.only_on("standin")
def test_it_keeps_a_gpus_rules(accelerator):
    from tests import standin

    x = torch.ones(3, device=accelerator, requires_grad=True)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device=accelerator, generator=torch.Generator())
    with standin.without_float64(), pytest.raises(TypeError, match="no float64"):
        torch.ones(3, dtype=torch.float64, device=accelerator)
    with torch.autocast("standin", torch.float16):
        assert x.half().softmax(0).dtype == torch.float32
    threads = []
    x.register_hook(lambda grad: threads.append(threading.current_thread()))
    x.sum().backward()
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@pytest.mark.only_on("standin")
def test_it_counts(accelerator):
    from tests import standin

    cost = standin.cost_of(lambda: torch.ones(100).to(accelerator).sin().cos().tolist())
    assert cost == standin.Cost(launches=2, waits=1, uploads=1, peak_bytes=cost.peak_bytes)
    assert 1600 <= cost.peak_bytes <= 2400
