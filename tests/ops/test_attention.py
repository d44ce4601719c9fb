"""`scaled_dot_product_attention` and `fp8_attention` against PyTorch in float64."""

import math

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, H100, KERNEL_DEVICE, assert_right
from torch.nn.attention import SDPBackend, sdpa_kernel

import solvent
from solvent import functional
from solvent.core import registry
from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.options import Options, resolved
from solvent.core.solver import Solution
from solvent.errors import UsageError
from solvent.kernels import sm90

WHERE = DEVICE.torch_device
FAMILIES = ("hopper", "direct", "composed")
attend = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def only(monkeypatch, request):
    """Returns a function that leaves one family of solvers on, so that no other can stand in for it."""

    def choose(family):
        if family == "hopper" and (reason := sm90.why_unavailable(KERNEL_DEVICE)):
            pytest.skip(reason)
        if family != "composed":
            request.getfixturevalue("kernels")
        for other in set(FAMILIES) - {family}:
            monkeypatch.setenv(f"SOLVENT_ATTENTION_{other.upper()}", "0")

    return choose


def randoms(*shapes, dtype=torch.float64):
    return [torch.randn(shape).to(WHERE, dtype) for shape in shapes]


def with_gradients(function, tensors, *arguments, **options):
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    y = function(*leaves, *arguments, **options)
    dy = (torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 2).to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, [each for each in leaves if each.requires_grad], dy)


def assert_like_pytorch(tensors, tolerance, **options):
    with sdpa_kernel(SDPBackend.MATH):
        wide = [each.double() if each.is_floating_point() else each for each in tensors]
        expected = with_gradients(F.scaled_dot_product_attention, wide, **options)
    for ours, theirs in zip(with_gradients(attend, tensors, **options), expected, strict=True):
        assert ours.shape == theirs.shape
        if theirs.numel():
            assert float((ours - theirs).abs().max()) <= tolerance * max(1.0, float(theirs.abs().max()))


def test_pytorchs_samples():
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile("seeded")  # the import has loaded a profile of its own
    info = next(each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", torch.float64))
    assert len(samples) > 10
    for sample in samples:
        options = sample.kwargs | {"dropout_p": 0.0}
        tensors = [sample.input, *sample.args, options.pop("attn_mask", None)]
        assert_like_pytorch([each.to(WHERE) for each in tensors if each is not None], 1e-12, **options)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(5, 3), (7, 3), (7, 2), (7,)], {"scale": -0.7}),
        ([(2, 3, 2, 5, 3), (3, 1, 7, 3), (7, 2), (2, 1, 1, 5, 7)], {}),
        ([(1, 1, 5, 3), (2, 3, 7, 3), (2, 3, 7, 2), (3, 1, 7)], {"scale": 0.0}),
        ([(2, 12, 5, 3), (2, 2, 7, 3), (2, 3, 7, 4)], {"enable_gqa": True, "is_causal": True}),
        ([(0, 2, 5, 3), (0, 2, 7, 3), (0, 2, 7, 4)], {}),
        ([(2, 2, 5, 3), (2, 2, 0, 3), (2, 2, 0, 4)], {}),
        ([(2, 2, 0, 3), (2, 2, 7, 3), (2, 2, 7, 4)], {}),
        ([(2, 2, 5, 0), (2, 2, 7, 0), (2, 2, 7, 4)], {"scale": 1.0}),
    ],
    ids=str,
)
def test_any_rank_broadcasts_and_empty_tensors(shapes, options):
    assert_like_pytorch(randoms(*shapes), 1e-12, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_qkv_is_read_in_place_and_the_heads_join_without_a_copy(only, family):
    only(family)
    (packed,) = randoms((2, 150, 3, 2, 64), dtype=torch.bfloat16)
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    assert_like_pytorch([q, k[:, :1], v[:, :1]], 2**-7, is_causal=True, enable_gqa=True)
    assert attend(q, k, v).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_empty_rows_give_zeros_and_a_huge_mask_keeps_its_gradient(only, family):
    only(family)
    tensors = randoms((1, 2, 5, 16), (1, 2, 70, 16), (1, 2, 70, 16), (5, 70), dtype=torch.float32)
    tensors[3][1], tensors[3][2, :66] = -math.inf, -math.inf
    assert_like_pytorch(tensors, 1e-5)
    y, dq, *_ = with_gradients(attend, [*tensors[:3], tensors[3] > 0])
    assert not y[:, :, 1].any()
    assert not dq[:, :, 1].any()
    tensors[3][1] = torch.finfo(torch.float32).min  # which swallows the scores, so the row is a plain mean
    tensors[0][:, :, 1] = 0
    found, expected = (
        with_gradients(attend, tensors),
        with_gradients(attend, [*tensors[:3], tensors[3].index_fill(0, torch.tensor(1, device=WHERE), 0)]),
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_nan_stays_in_its_row_or_head(only, family):
    only(family)
    q, k, v = randoms(*[(1, 3, 70, 64)] * 3, dtype=torch.bfloat16)
    q[0, 0, 5, 1], k[0, 1, 69, 0] = math.nan, math.nan
    y, dq, dk, dv = (each[0].isnan().any(2) for each in with_gradients(attend, [q, k, v]))
    assert y.sum(1).tolist() == dq.sum(1).tolist() == [1, 70, 0]
    assert dk.sum(1).tolist() == dv.sum(1).tolist() == [70, 70, 0]


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_dropout_follows_the_generator_in_both_passes(only, family):
    only(family)
    q, k = randoms((1, 2, 40, 16), (1, 2, 32, 16), dtype=torch.float32)
    v = torch.eye(32, device=WHERE).expand(1, 2, 32, 32)
    torch.manual_seed(1)
    found = with_gradients(attend, [q, k, v], dropout_p=0.25)
    kept = found[0] != 0
    assert 0.7 < kept.float().mean() < 0.8
    expected = with_gradients(lambda q, k, v: ((q @ k.mT / 4).softmax(3) * kept / 0.75) @ v, [q, k, v])
    torch.testing.assert_close(found, expected)
    assert not torch.equal(attend(q, k, v, dropout_p=0.25), found[0])
    torch.manual_seed(1)
    with solvent.options(vendor=True):
        torch.testing.assert_close(attend(q, k, v, dropout_p=0.25), found[0])
    assert not attend(q, k, v, dropout_p=1.0).any()


@pytest.mark.parametrize("tiles", [1, 3, 8])
def test_blocks_of_rows_of_members_and_of_heads(monkeypatch, tiles):
    """Large problems are cut so, in the portable backward pass and in the composition."""
    monkeypatch.setattr("solvent.ops.attention.solvers.direct_backward.MAX_BLOCK_BYTES", tiles * 4 * 64 * 64)
    monkeypatch.setattr("solvent.ops.attention.solvers.composed.piece_bytes", lambda _: tiles * 4 * 64 * 40)
    line = "q=2x4x70x8 k=2x2x40x8 v=2x2x40x8 mask=1x4x1x40 causal dropout mask_gradient"
    problem = registry.parse_problem(f"attention bwd fp16 {line}")
    solvers = [each for each in registry.solvers_for(problem) if not each.why_not(problem, KERNEL_DEVICE)]
    assert_right([Solution(problem, each, each.configs(problem, KERNEL_DEVICE)[-1]) for each in solvers], KERNEL_DEVICE)


@pytest.mark.parametrize("mask", ["5x6x70x50", "1x6x70x50", "5x1x1x50", "1x1x70x1", "5x6x1x1"])
def test_a_sampled_reference_covers_the_masks_gradient(monkeypatch, mask):
    monkeypatch.setattr("solvent.ops.attention.primitive.sample_limit", lambda _: 1)
    problem = registry.parse_problem(f"attention bwd fp64 q=5x6x70x4 k=5x3x50x4 v=5x3x50x4 mask={mask} mask_gradient")
    assert_right([registry.solution(problem, DEVICE, "attention.composed.bwd", "default")], DEVICE)


def test_higher_derivatives_and_forward_mode():
    q, k, v, mask = (each.requires_grad_() for each in randoms((1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 2), (3, 4)))
    assert torch.autograd.gradcheck(attend, (q, k, v, mask), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda q, k: attend(q, k, k, is_causal=True), (q, k), fast_mode=True)


def test_autocast_and_the_vendor():
    q, k, v = (each.requires_grad_() for each in randoms(*[(1, 2, 8, 8)] * 3, dtype=torch.float32))
    assert "Solvent" in attend(q, k, v).grad_fn.name()
    with solvent.options(vendor=True), torch.autocast(WHERE.type, torch.bfloat16):
        y = attend(q, k, v)
        assert "Solvent" not in y.grad_fn.name()
        torch.testing.assert_close(y, F.scaled_dot_product_attention(q, k, v), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.ones(4)}, "at least 2 dimensional"),
        ({"key": torch.ones(1, 4, 5, 3)}, "key must have the features of query"),
        ({"value": torch.ones(1, 4, 6, 4)}, "and the length of value"),
        ({"key": torch.ones(1, 2, 5, 4)}, "groups need enable_gqa=True"),
        ({"key": torch.ones(1, 3, 5, 4), "enable_gqa": True}, "must divide the number of heads in query"),
        ({"value": torch.ones(1, 4, 5, 4).half()}, "should be the same"),
        ({"attn_mask": torch.ones(5, 5).long()}, "attn_mask dtype to be bool or float"),
        ({"attn_mask": torch.ones(5, 4)}, r"attn_mask must have a shape that broadcasts to \[1, 4, 5, 5\]"),
        ({"dropout_p": 1.5}, "dropout probability"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        attend(**dict.fromkeys(("query", "key", "value"), torch.ones(1, 4, 5, 4)) | changes)


def test_compiled_for_any_length_and_exported():
    class Model(torch.nn.Module):
        def forward(self, q, k):
            return attend(q, k, k, k[:, :, None, :, 0] > -1, enable_gqa=True)

    compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True)
    exported = torch.export.export(Model(), tuple(randoms((2, 3, 5, 4), (2, 1, 7, 4)))).module()
    for other, queries, keys in [(compiled, 5, 7), (compiled, 9, 6), (exported, 5, 7)]:
        tensors = randoms((2, 3, queries, 4), (2, 1, keys, 4))
        with torch.compiler.set_stance("fail_on_recompile" if queries == 9 else "default"):
            torch.testing.assert_close(with_gradients(other, tensors), with_gradients(Model(), tensors))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_with_miopens_scales(dtype):
    q, k, v = ((20 * each).to(dtype) for each in randoms((2, 4, 9, 16), (2, 2, 11, 16), (2, 2, 11, 16)))
    (bias,), most = randoms((9, 11), dtype=torch.float32), torch.finfo(dtype).max
    scales = {"descale_q": 0.03, "descale_k": torch.tensor([0.07], device=WHERE), "descale_v": 0.1}
    found = functional.fp8_attention(q, k, v, bias, **scales, scale_s=64.0, descale_s=1 / 64, scale_o=most / 2)
    k, v = (each.double().repeat_interleave(2, 1) for each in (k, v))
    scores = q.double() @ k.mT * (0.03 * 0.07 / 4) + bias
    y = (p := scores.softmax(3)) @ v * 0.1
    assert found.output.dtype == dtype
    assert y.abs().max() > 2
    expected = (y * most / 2).clamp(-most, most)
    torch.testing.assert_close(found.output.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=2e-3 * most)
    expected = p.max(), y.abs().max(), scores.amax(3), p.amax(3)
    torch.testing.assert_close([each.double() for each in found[1:]], expected, rtol=3e-3, atol=1e-3)
    with pytest.raises(UsageError, match="descale_q must have one element"):
        functional.fp8_attention(q, q, q, descale_q=bias)
    with pytest.raises(UsageError, match="must be one of e4m3"):
        functional.fp8_attention(k, k, v)


def sized(direction, batch, length, depth, more=""):
    shape = f"{batch}x4x{length}x{depth}"
    return registry.parse_problem(f"attention {direction} bf16 q={shape} k={shape} v={shape} {more}")


@pytest.mark.parametrize(("direction", "depth"), [("fwd", 128), ("fwd", 512), ("bwd", 128), ("bwd", 512)])
def test_memory_is_linear_and_a_new_length_needs_no_new_kernel(direction, depth):
    kernels = []
    for batch, length in [(1, 20000), (3, 17001), (1, 60000)]:
        problem = sized(direction, batch, length, depth)
        solution = Ranker(problem, H100, resolved(Options(switches=(("vendor", False),)))).ranking()[0].solution
        assert solution.solver.family != "composed"
        assert solution.workspace_bytes(H100) <= default_limit(problem)
        kernels.append(set(solution.specializations(H100)))
    assert kernels[0] == kernels[1] == kernels[2]


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    ("problem", "family"),
    [
        (sized("fwd", 8, 1000, 64), "hopper"),
        (sized("fwd", 8, 1000, 64, "mask=1x1x1x1000"), "direct"),
        (sized("fwd", 8, 1000, 64, "dropout"), "direct"),
        (sized("fwd", 8, 20, 64), "vendor"),
        (sized("fwd", 1, 20, 512), "hopper"),
        (sized("bwd", 8, 1000, 64), "hopper"),
        (sized("bwd", 8, 1000, 512), "direct"),
    ],
    ids=str,
)
def test_the_choice_on_an_h100(problem, family):
    ranker = Ranker(problem, H100, resolved(Options(switches=(("vendor", True),))))
    assert ranker.ranking()[0].solution.solver.family == family


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES[:2])
@pytest.mark.parametrize("leading", [(70000, 1), (1, 70000)], ids=str)
def test_more_than_65535_samples_or_heads(only, family, leading):
    only(family)
    assert_like_pytorch(randoms(*[(*leading, 2, 64)] * 3, dtype=torch.bfloat16), 2**-6)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_tensors_past_2_31_elements(only, family):
    only(family)
    q, k = (torch.randn(16400, 8, n, 64, dtype=torch.bfloat16, device=WHERE, requires_grad=True) for n in (256, 16))
    y = attend(q, k, k)
    found = y, *torch.autograd.grad(y, (q, k), q.detach())
    q, k = (each[-2:].detach().clone().requires_grad_() for each in (q, k))
    y = attend(q, k, k)
    torch.testing.assert_close([each[-2:] for each in found], [y, *torch.autograd.grad(y, (q, k), q.detach())])


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 512])
def test_graphs_and_streams_repeat_bit_for_bit(depth):
    tensors, found, graph = randoms(*[(2, 4, 1500, depth)] * 3, dtype=torch.bfloat16), [], torch.cuda.CUDAGraph()
    assert_like_pytorch(tensors, 2**-7)
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 3:
        with torch.cuda.stream(stream):
            found.append(with_gradients(attend, tensors))
    with torch.cuda.graph(graph):
        found.append(with_gradients(attend, tensors))
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(a, b) for results in found[1:] for a, b in zip(found[0], results, strict=True))
