"""What the tests of the `torch.compile` back end share."""

import pytest
import torch

from kernweave import torch_backend


@pytest.fixture(name="compiles", autouse=True)
def fresh_compiler(monkeypatch):
    """The threads of each model that is compiled."""
    made, real = [], torch_backend._traced_model
    monkeypatch.setattr(
        torch_backend, "_traced_model", lambda *x: made.append(x[1].threads) or real(*x)
    )
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield made


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="kernweave", dynamic=dynamic, options=options)
