"""PyTorch's own samples and error inputs."""

import math

import hypothesis
import pytest
import torch
from support.helpers import DEVICE, THOROUGH
from torch.utils._pytree import tree_leaves, tree_map

from solvent import functional

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
OTHERS = [f"{kind}{mode}_pool{rank}d" for kind in ("", "adaptive_") for mode in ("max", "avg") for rank in (1, 2, 3)]
OTHERS += ["relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish", "sigmoid", "tanh", "softplus"]
OTHERS += ["prelu", "softmax", "softmax.with_dtype", "log_softmax", "log_softmax.with_dtype", "local_response_norm"]
OTHERS += ["layer_norm", "rms_norm", "group_norm", "instance_norm", "add", "mul", "minimum", "maximum", "vector_norm"]
OTHERS += ["sum", "prod", "mean", "amin", "amax", "argmin", "argmax"]
OTHERS += [f"{name}.reduction_{kind}_dim" for name in ("min", "max") for kind in ("with", "no")]
_MANY = 10_000 if THOROUGH else 24
PATHS = {
    "kernels": (torch.float32, 4 if DEVICE.is_gpu else _MANY // 2),  # on a GPU, most samples compile a kernel
    "fp64": (torch.float64, _MANY),
    "bf16": (torch.bfloat16, _MANY // 2),
    "vendor": (torch.float32, _MANY // 2),
}
"""The type of each run, and about how many of a function's samples it takes."""


@pytest.fixture(scope="module")
def op_infos():
    # The import would freeze PyTorch's back-end flags for every later test.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile("seeded")  # it has loaded a profile of its own
    return {
        ".".join(filter(None, [op.name.rpartition(".")[2], op.variant_test_name])): op
        for op in sorted(op_db, key=lambda op: op.name.startswith("nn."))
        if op.name.rpartition(".")[0] in ("", "nn.functional", "linalg")
    }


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


def results(function, sample, *conversion):
    """The outputs, the gradients of the first, and the arguments afterwards."""

    def copy(item):
        if not torch.is_tensor(item):
            return item
        return item.detach().to(*conversion, copy=True).requires_grad_(item.requires_grad)

    arguments, keywords = tree_map(copy, ((sample.input, *sample.args), sample.kwargs))
    tensors = [item for item in tree_leaves((arguments, keywords)) if torch.is_tensor(item)]
    y, *others = tree_leaves(function(*arguments, **keywords))
    gradient = (torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 2).to(y.dtype)
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = torch.autograd.grad(y, wanted, gradient, materialize_grads=True) if y.requires_grad else ()
    return y, *(index for index in others if not index.is_floating_point()), *gradients, *tensors


def largest(tensor):
    return max(tensor.detach().nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)


def summing_error(truth, dtype):
    return 32 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps * (1 + largest(truth))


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
    for sample in samples:
        actual = results(getattr(functional, name), sample, DEVICE.torch_device)
        for ours, theirs in zip(actual, results(op.op, sample, torch.float64), strict=True):
            assert ours.dtype == dtype
            tolerances = {"rtol": torch.finfo(dtype).eps, "atol": summing_error(theirs, dtype)}
            torch.testing.assert_close(ours.cpu().double(), theirs, **tolerances)


@pytest.mark.parametrize("path", ["kernels", "fp64", "vendor"])
def test_samples_of_ctc_loss(op_infos, path, request, monkeypatch):
    dtype, op = PATHS[path][0], op_infos["ctc_loss"]
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=True))
    if path == "kernels":
        request.getfixturevalue("kernels")
        samples = samples if DEVICE.is_gpu else samples[-1:]  # a second each in the interpreter
    if path == "vendor":
        monkeypatch.delenv("SOLVENT_VENDOR")
    assert samples
    for sample in samples:
        actual = results(functional.ctc_loss, sample, DEVICE.torch_device)
        truths = results(lambda x, *args, **kwargs: op.op(x.double(), *args, **kwargs), sample, "cpu")
        for ours, truth in zip(actual, truths, strict=True):
            # PyTorch's own error grows with the frames.
            own = len(sample.input) * summing_error(truth, dtype if path == "vendor" else torch.float64)
            torch.testing.assert_close(
                ours.cpu().double(), truth.double(), rtol=0, atol=summing_error(truth, dtype) + own
            )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", OTHERS)
def test_samples_of_the_other_primitives(op_infos, name, path, request, monkeypatch):
    """In 16 bits a gradient comes from a rounded result, so there the bar is PyTorch's own error."""
    (dtype, most), op, function = PATHS[path], op_infos[name], name.partition(".")[0]
    if path == "kernels":
        request.getfixturevalue("kernels")
    elif DEVICE.is_gpu:
        pytest.skip("the CPU's solvers")
    if path == "vendor":
        monkeypatch.delenv("SOLVENT_VENDOR")
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=True))
    if name == "vector_norm":
        samples = [sample for sample in samples if sample.kwargs.get("ord", 2) in (1, 2, math.inf)]
    assert samples
    for sample in samples[:: (len(samples) // most) | 1]:
        actual = results(getattr(functional, function), sample, DEVICE.torch_device)
        truths = results(op.op, sample, torch.float64)
        baselines = (
            results(op.op, sample, "cpu") if dtype in op.supported_dtypes("cpu") else [t.to(dtype) for t in truths]
        )
        for ours, baseline, truth in zip(actual, baselines, truths, strict=True):
            assert ours.dtype == baseline.dtype, sample
            error = summing_error(truth, dtype) + 2 * largest(baseline - truth)
            tolerances = {"rtol": torch.finfo(dtype).eps, "atol": error} if ours.is_floating_point() else {}
            torch.testing.assert_close(ours.cpu().to(truth.dtype), truth, equal_nan=True, **tolerances)


@pytest.mark.parametrize("name", OTHERS)
def test_error_inputs_of_the_other_primitives(op_infos, name):
    """Most of PyTorch's messages name its own operators, so only their types are compared."""
    op = op_infos[name]
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        sample = error.sample_input
        if name == "group_norm" and not sample.input.numel():  # PyTorch 2.16 refuses what its earlier releases took
            assert functional.group_norm(sample.input, *sample.args).shape == sample.input.shape
        elif "out" not in sample.kwargs:
            with pytest.raises(error.error_type):
                getattr(functional, name.partition(".")[0])(sample.input, *sample.args, **sample.kwargs)


def test_samples_of_dropout(op_infos):
    """Dropout's masks are Solvent's own, so each element is either dropped or scaled."""
    for sample in op_infos["dropout"].sample_inputs(DEVICE.torch_device, torch.float32):
        p = sample.kwargs.get("p", 0.5) * sample.kwargs.get("training", True)
        y, scaled = functional.dropout(sample.input, *sample.args, **sample.kwargs), sample.input / (1 - p or math.inf)
        torch.testing.assert_close(y, scaled.where(y != 0, 0) if p else scaled)
