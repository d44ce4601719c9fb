"""PyTorch's own samples and error inputs."""

import pytest
import torch
from support import DEVICE, THOROUGH
from torch.utils._pytree import tree_leaves, tree_map

from solvent import functional

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.fixture(scope="module")
def op_infos():
    # The import would freeze PyTorch's back-end flags for every later test.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    usual = sorted((op for op in op_db if not op.variant_test_name), key=lambda op: op.name.startswith("nn."))
    return {op.name.removeprefix("nn.functional."): op for op in usual}


def run(function, sample, convert):
    tensors = [None if t is None else convert(t).detach().requires_grad_() for t in (sample.input, *sample.args)]
    y = function(*tensors, **sample.kwargs)
    gradient = torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 2
    return y, *torch.autograd.grad(y, [t for t in tensors if t is not None], gradient.to(y.dtype))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(op_infos, name, dtype, monkeypatch, request):
    if dtype == torch.float32:  # the others keep to the compositions without a GPU, for speed
        request.getfixturevalue("kernels")
    elif DEVICE.is_gpu and dtype.is_complex:
        monkeypatch.setenv("SOLVENT_CONV_IGEMM", "0")  # strided parts would compile every kernel anew
    wide = torch.complex128 if dtype.is_complex else torch.float64
    samples = list(op_infos[name].sample_inputs("cpu", dtype))
    if dtype == torch.float32 and not DEVICE.is_gpu and not name.endswith("1d"):  # seconds each in the interpreter
        samples = samples[:: int(name[-2])]
        if name == "conv_transpose3d" and not THOROUGH:  # 120 taps in groups take longer than all other samples
            samples = [sample for sample in samples if sample.kwargs.get("groups", 1) == 1]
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


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["batch_norm", "native_batch_norm", "unfold"])
def test_samples_of_batch_norm_and_unfold(op_infos, name, dtype, request):
    """PyTorch has none for fold, which is unfold's gradient here."""
    op = op_infos[name]
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=True))
    assert samples
    if dtype == torch.float32:
        request.getfixturevalue("kernels")
    if name == "unfold" and (dtype == torch.float32 or DEVICE.is_gpu):  # each window is a kernel of its own
        samples = samples[::11]

    def results(function, sample, *conversion):
        def copy(item):
            return (
                item.detach().to(*conversion, copy=True).requires_grad_(item.requires_grad)
                if torch.is_tensor(item)
                else item
            )

        arguments, keywords = tree_map(copy, ((sample.input, *sample.args), sample.kwargs))
        tensors = [item for item in tree_leaves((arguments, keywords)) if torch.is_tensor(item)]
        y = tree_leaves(function(*arguments, **keywords))[0]
        gradient = (torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 2).to(y.dtype)
        return y, *torch.autograd.grad(y, [t for t in tensors if t.requires_grad], gradient), *tensors

    for sample in samples:
        actual = results(getattr(functional, name), sample, DEVICE.torch_device)
        for ours, theirs in zip(actual, results(op.op, sample, torch.float64), strict=True):
            largest = max(theirs.detach().abs().flatten().tolist(), default=0)
            summing = 32 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps * (1 + largest)
            assert ours.dtype == dtype
            torch.testing.assert_close(ours.cpu().double(), theirs, rtol=torch.finfo(dtype).eps, atol=summing)
