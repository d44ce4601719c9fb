"""How a launch hands its per-call values to a kernel."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
from support.helpers import KERNEL_DEVICE

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.runtime import cuda_driver, device, language
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Pointer

pytestmark = pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))


class Terms(NamedTuple):
    scale: Any
    addends: Any
    shift: Any


@jit
def scaled_sum(terms, y, last, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(y + index, combined(terms, index) + tl.cast(last, tl.float32))


@jit
def combined(terms, index):
    total = tl.zeros(index.shape, tl.float32)
    for i in tl.static_range(3):
        if terms.addends[i] is not None:
            total += tl.load(terms.addends[i] + index)
    total *= tl.cast(terms.scale, tl.float32)
    if terms.shift is not None:
        total += tl.cast(terms.shift, tl.float32)
    return total


def two_launches(chip):
    """y = scale * (scale * (a + b) + last)[8:] + scale * a[:8]. The problem has no `c`, `shift` or `other`."""
    specs = {name: TensorSpec.of(torch.empty(size)) for name, size in {"a": 16, "b": 16, "y": 8}.items()}
    outputs = {"y": specs.pop("y")}
    launches = Launches(SimpleNamespace(named_inputs=specs, scalars=("scale", "last"), named_outputs=outputs), chip)
    launches.scratch("unused", torch.float32, 1)
    launches.scratch("sum", torch.float32, 16)
    launches.launch(scaled_sum, 1, [Terms("scale", ("a", "c", "b"), "shift"), "sum"], {"COUNT": 16}, ["last"])
    second_half = View("sum", Pointer(torch.float32, 16, 32))
    launches.launch(scaled_sum, 1, [Terms("scale", (second_half, "a", None), None), "y"], {"COUNT": 8}, ["other"])
    return launches.plan()


@pytest.mark.parametrize("direct", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_tuples_hold_pointers_absent_pointers_and_scalars(direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(cuda_driver, "is_plain", lambda binary: False)
    plan = two_launches(KERNEL_DEVICE)
    for launch in plan.launches:
        launch.prepare()
    place = KERNEL_DEVICE.torch_device
    a, b, y = torch.arange(16.0, device=place), torch.ones(16, device=place), torch.empty(8, device=place)
    plan.run([a, b, 2.0, 0.5], [y], torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=place))
    assert torch.equal(y, 2 * (2 * (a + b) + 0.5)[8:] + 2 * a[:8])


def test_parameters_are_laid_out_in_the_order_of_the_leaves():
    assert [launch.parameter_format() for launch in two_launches(device.target("sm_90")).launches] == ["dPPPdPP"] * 2
