"""Lets a convolution gather the statistics of a group or instance norm that reads its result.

The two stay separate calls, since the result often has other users, such as the next block's shortcut.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import Effects, Usage, set_effects
from solvent.pytorch.passes.patterns.convolution import ConvolutionActivation
from solvent.pytorch.passes.patterns.sample_norms import FusedGroupNorm


def share_group_statistics(graph: Graph) -> None:
    """Gives both calls one list, into which the convolution puts the mean and invstd if it has gathered them."""
    usage = Usage(graph)
    for node in [node for node in graph.nodes if isinstance(node.target, FusedGroupNorm | ConvolutionActivation)]:
        if (first := next(iter(node.target.unfused))) not in ("group_norm", "input_group_norm"):
            continue
        x, (groups, *_, eps) = node.args[0], node.kwargs[first]
        if not isinstance(x.target, ConvolutionActivation) or isinstance(groups, Node) or isinstance(eps, Node):
            continue
        if any(writer < node for writer in usage.writers(x, after=x)):
            continue
        if "measured_for" not in x.kwargs:
            with graph.inserting_before(x):
                set_effects(new := graph.call_function(list), Effects())
            x.update_kwarg("measured_for", ((groups, float(eps)), new))
        norm, statistics = x.kwargs["measured_for"]
        if norm == (groups, eps):
            node.update_kwarg("statistics", statistics)
