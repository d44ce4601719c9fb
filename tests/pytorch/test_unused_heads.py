"""DDP sends None into a result that the loss leaves out. The parameters behind only that result get no gradient."""

import pytest
import torch
import torch.nn.functional as F
from support.small_models import image, net, pair
from torch.testing import assert_close


class Sink(torch.autograd.Function):
    """What DDP puts behind a model's results with `find_unused_parameters`."""

    @staticmethod
    def forward(ctx, *results):
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in results)

    @staticmethod
    def backward(ctx, *gradients):
        return gradients


def _split_and_joined(m, x):
    first, second = m.conv(x).chunk(2, 1)
    return m.conv(torch.cat([second.sin(), first], 1))


HEADS = {
    "convolution": lambda m, x: m.conv(x).relu(),
    "batch norms": lambda m, x: F.max_pool2d((m.bn(m.conv(x)) + m.bn2(m.conv(x))).relu(), 2),
    "group norm": lambda m, x: m.conv(F.silu(m.gn(x))),
    "split and joined": _split_and_joined,
}


@pytest.mark.usefixtures("always", "kernels")
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_an_unused_head_gets_no_gradients(head):
    def forward(m, x):
        trunk = m.other(x)
        return trunk * 2, head(m, trunk)

    def gradients(model):
        Sink.apply(*model(image()))[0].sum().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_close(*map(gradients, pair(net(forward))))
