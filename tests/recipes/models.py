"""What the tests of the pages on inference share."""

import os
from pathlib import Path


def multiply_on_the_host():
    """Stand in for the one kernel of ``Linear``, which the simulator cannot run."""
    import torch

    def forward(layer, x):
        assert x.is_cuda
        assert x.device == layer.weight.device
        host = (tensor.cpu() for tensor in (x, layer.weight, layer.bias))
        return torch.nn.functional.linear(*host).to(x.device)

    torch.nn.Linear.forward = forward


def recorded(load, simulated):
    """Wrap a page's loader, so that `loads` lists the processes that have called it."""

    def record_and_load():
        with open("loads", "a") as file:
            print(os.getpid(), file=file)
        if simulated:
            multiply_on_the_host()
        return load()

    return record_and_load


def loads():
    return sorted(map(int, Path("loads").read_text().split()))
