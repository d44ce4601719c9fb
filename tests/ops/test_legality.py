"""Whether a call is legal, and its result's type and layout, depend on neither the solver nor a warm cache."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random

import solvent
from solvent import functional as S

CALLS = {
    "max_pool": lambda x: getattr(S, f"max_pool{x.dim() - 2}d")(x, 1, return_indices=True),
    "avg_pool": lambda x: getattr(S, f"avg_pool{x.dim() - 2}d")(x, x.shape[2:]),
    "adaptive_max_pool": lambda x: getattr(S, f"adaptive_max_pool{x.dim() - 2}d")(x, 1, True),
    "adaptive_avg_pool": lambda x: getattr(S, f"adaptive_avg_pool{x.dim() - 2}d")(x, 3),
    "prelu": lambda x: S.prelu(x, x.new_ones(1)),
    "wide hardtanh": lambda x: S.hardtanh(x, -1e6, 1e6),
    "negative slope in place": lambda x: S.leaky_relu(x.clone(), -0.5, inplace=True),
    "log_softmax": lambda x: S.log_softmax(x, 1),
    "rms_norm": lambda x: S.rms_norm(x, x.shape[-1:]),
    "sum": lambda x: S.sum(x, 2, keepdim=True),
    "max": lambda x: S.max(x, 0),
    "add": lambda x: S.add(x, x[:, :1]),
}


def layouts(dtype):
    for shape in [(2, 3, 4), (2, 3, 2, 4), (2, 1, 2, 4), (2, 3, 1, 1), (1, 3, 2, 1, 4)]:
        x = random(*shape, dtype=dtype)
        last = x.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1).copy_(x)
        yield from (x, last, random(*shape, 2, dtype=dtype)[..., 0], x[:, :1].expand(shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_results_are_alike_with_and_without_the_vendor(name, dtype):
    def outcome(x, vendor, autocast):
        with solvent.options(vendor=vendor), torch.autocast(x.device.type, enabled=autocast):
            found = CALLS[name](x.detach().requires_grad_())
        results = found if isinstance(found, tuple) else (found,)
        results[0].sum().backward()
        return [(result.shape, result.stride(), result.dtype) for result in results]

    for x, autocast in itertools.product(layouts(dtype), (False, True)):
        assert outcome(x, True, autocast) == outcome(x, False, autocast), (x.shape, x.stride(), autocast)


@pytest.mark.parametrize("vendor", [True, False])
@pytest.mark.parametrize("return_indices", [True, False])
def test_max_pool3d_has_pytorchs_type_under_autocast(vendor, return_indices):
    x = random(1, 2, 4, 4, 4, dtype=torch.bfloat16)
    with solvent.options(vendor=vendor), torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        ours, theirs = (module.max_pool3d(x, 2, return_indices=return_indices) for module in (S, F))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "legal", "equal"),
    [
        (lambda x, value: S.conv2d(x, x, stride=value), 2, 2.0),
        (lambda x, value: S.conv2d(x, x, padding=value), (1, 1), (1, 1.0)),
        (lambda x, value: S.conv2d(x, x, dilation=value), [1, 1], [True, 1]),
        (lambda x, value: S.conv2d(x, x, groups=value), 1, True),
        (lambda x, value: S.max_pool2d(x, value), (2, 2), (2, 2.0)),
        (lambda x, value: S.avg_pool2d(x, 2, divisor_override=value), 1, True),
        (lambda x, value: S.softmax(x, value), 1, 1.0),
        (lambda x, value: S.sum(x, value), [0, 1], [False, 1]),
        (lambda x, value: S.unfold(x, value), 2, 2.0),
        (lambda x, value: S.group_norm(x, value), 2, 2.0),
        (lambda x, value: S.layer_norm(x, value), (4,), (4.0,)),
        (lambda x, value: S.convolution_activation(x, x, stride=value), 2, 2.0),
    ],
)
def test_a_warm_call_refuses_what_a_cold_one_does(call, legal, equal):
    x = random(2, 2, 4, 4)
    call(x, legal)
    with pytest.raises(TypeError):
        call(x, equal)


def test_a_convolutions_layout_follows_the_libraries_switches():
    x = random(2, 4, 3, 9, 9, dtype=torch.float32).contiguous(memory_format=torch.channels_last_3d)
    for enabled in (True, False):
        with torch.backends.mkldnn.flags(enabled, allow_tf32=None), torch.backends.cudnn.flags(enabled):
            assert S.conv3d(x, x[..., :2, :2, :2]).stride() == F.conv3d(x, x[..., :2, :2, :2]).stride()


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("side", [4, 200])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_global_max_pooling_names_the_last_nan(side, layout):
    x = random(1, 3, side, side, dtype=torch.float32).contiguous(memory_format=layout)
    x[0, 0, 0, 1] = x[0, 0, 2, 0] = x[0, 0, -1, 1] = x[0, 1, 1, 1] = torch.nan
    found = []
    for module, leaf in ((S, x.requires_grad_()), (F, x.detach().cpu().requires_grad_())):
        gradient = torch.autograd.grad(module.adaptive_max_pool2d(leaf, 1).sum(), leaf)
        found.append([*module.max_pool2d(leaf, side, return_indices=True), *gradient])
    torch.testing.assert_close(*found, equal_nan=True, check_device=False)
