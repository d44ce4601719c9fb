"""PyTorch's own samples and error inputs for the six convolutions."""

import pytest
import torch
from support import DEVICE, KERNEL_DEVICE

from solvent import functional
from solvent.ops.conv import autograd

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.fixture(scope="module")
def op_infos():
    # The import would freeze PyTorch's back-end flags for every later test.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.name.removeprefix("nn.functional."): op for op in op_db}


def run(function, sample, convert):
    tensors = [None if t is None else convert(t).detach().requires_grad_() for t in (sample.input, *sample.args)]
    y = function(*tensors, **sample.kwargs)
    gradient = torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 2
    return y, *torch.autograd.grad(y, [t for t in tensors if t is not None], gradient.to(y.dtype))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(op_infos, name, dtype, monkeypatch):
    if dtype == torch.float32:  # the others keep to the compositions without a GPU, for speed
        monkeypatch.setattr(autograd, "describe", lambda _: KERNEL_DEVICE)
    elif DEVICE.is_gpu and dtype.is_complex:
        monkeypatch.setenv("SOLVENT_CONV_IGEMM", "0")  # strided parts would compile every kernel anew
    wide = torch.complex128 if dtype.is_complex else torch.float64
    samples = list(op_infos[name].sample_inputs("cpu", dtype))
    assert samples
    for sample in samples:
        expected = run(op_infos[name].op, sample, lambda t: t.to(wide))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            actual = run(getattr(functional, name), sample, lambda t: t.to(DEVICE.torch_device))
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.dtype == dtype
            summing = (
                32 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps * float(theirs.detach().abs().max())
            )
            torch.testing.assert_close(ours.cpu().to(wide), theirs, rtol=torch.finfo(dtype).eps, atol=summing)


@pytest.mark.parametrize("name", NAMES[:3])
def test_error_inputs(op_infos, name):
    errors = list(op_infos[name].error_inputs("cpu"))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            getattr(functional, name)(sample.input, *sample.args, **sample.kwargs)
