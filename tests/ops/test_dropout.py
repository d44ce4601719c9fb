"""Dropout's masks."""

import pytest
import torch
import torch.utils.checkpoint
from support.helpers import DEVICE, random

import solvent
from solvent import functional
from solvent.framework.dispatch import has_kernels
from solvent.ops.dropout.primitive import philox


def test_the_reference_generator_gives_the_published_answer():
    """From Random123's known-answer tests, for a counter and a key of 0."""
    assert philox(torch.tensor(0), 0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.usefixtures("each_path")
def test_masks_follow_pytorchs_seed_and_drop_the_asked_share():
    ones = torch.ones(100, 200, device=DEVICE.torch_device)
    torch.manual_seed(1)
    first, second = (functional.dropout(ones, 0.25) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(functional.dropout(ones, 0.25), first)
    assert first.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert float((first == 0).float().mean()) == pytest.approx(0.25, abs=0.01)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.25**2, abs=0.006)
    assert not functional.dropout(ones, 1.0).any()


@pytest.mark.usefixtures("each_path")
def test_the_backward_pass_makes_the_mask_again_from_eight_bytes():
    x, saved = random(2, 24, 5, 4, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y = functional.dropout(x.contiguous(memory_format=torch.channels_last), 0.5)
    gradient = random(*x.shape, seed=1)
    assert torch.equal(torch.autograd.grad(y, x, gradient)[0], 2 * gradient * (y != 0))
    assert saved == [8] or not has_kernels(x.device)


def test_checkpointing_recomputes_the_same_mask():
    x = random(500, grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: functional.dropout(x).square(), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 8 * x * (y != 0))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("options", [{"check_numerics": "warn"}, {"vendor": False}], ids=str)
def test_a_second_run_with_other_options_has_the_same_mask(options, use_reentrant):
    x = random(500, grad=True)
    with solvent.options(vendor=True):
        with solvent.options(**options):
            y = torch.utils.checkpoint.checkpoint(functional.dropout, x, use_reentrant=use_reentrant)
        y.sum().backward()
    assert torch.equal(x.grad, 2 * (y != 0).to(x))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_has_a_new_mask_for_both_passes():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x = torch.ones(4096, device="cuda", requires_grad=True)

        def run():
            y = functional.dropout(x)
            return y, *torch.autograd.grad(y, x, x.detach())

        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            y, gradient = run()
        masks = set()
        for _ in range(3):
            graph.replay()
            assert torch.equal(y, gradient)
            masks.add(tuple(y.tolist()))
    assert len(masks) == 3
