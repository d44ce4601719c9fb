"""PyTorch's operators that stand in for a kernel keep its result's type under CUDA autocast, which widens some."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from solvent import functional as S

CALLS = {
    "alone": lambda x, w, name: S.activation(x, name),
    "after a convolution": lambda x, w, name: S.convolution_activation(x, w, activation=name),
    "after a norm": lambda x, w, name: S.batch_norm_activation(x, None, None, training=True, activation=name),
    "after a broadcast residual": lambda x, w, name: S.batch_norm_activation(
        x, None, None, training=True, activation=name, residual=x.new_empty(1)
    ),
    "an empty sum": lambda x, w, name: S.reduce(x.new_empty(0, 2), "sum"),
}


@pytest.fixture
def cuda_autocast():
    """`torch.autocast` would switch itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    yield
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", before)


@pytest.mark.usefixtures("cuda_autocast")
@pytest.mark.parametrize("name", ["power:1:0.5:2", "softplus"])
@pytest.mark.parametrize("call", CALLS)
def test_a_traced_call_keeps_its_type(call, name):
    with FakeTensorMode(), torch.no_grad():
        x, w = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in ((2, 4, 5, 5), (4, 4, 1, 1)))
        assert x.pow(2).dtype == torch.float32
        assert CALLS[call](x, w, name).dtype == torch.bfloat16
