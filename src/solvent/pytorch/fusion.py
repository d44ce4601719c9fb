"""Finds the chains of a traced forward pass that can run as one call without anything noticing."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F

from solvent.errors import UsageError
from solvent.ops.common.activations import Activation
from solvent.pytorch.chains import Addition, Chain, Nonlinearity, NormChain, bypassed, count_batches
from solvent.pytorch.graph import Node, Variable, function_of, leaves
from solvent.pytorch.recording import asks_rank
from solvent.pytorch.routes import CONVOLUTIONS, convolution_layer
from solvent.pytorch.synchronized import synchronized_batch_norm

BATCH_NORMS = (F.batch_norm, synchronized_batch_norm)
ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")
NAMERS: dict[Any, Callable[..., str]] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), lambda inplace=False: "relu"),
    **dict.fromkeys((F.sigmoid, torch.sigmoid, "sigmoid", "sigmoid_"), lambda: "sigmoid"),
    **dict.fromkeys((F.tanh, torch.tanh, "tanh", "tanh_"), lambda: "tanh"),
    F.relu6: lambda inplace=False: "relu6",
    F.silu: lambda inplace=False: "silu",
    F.hardswish: lambda inplace=False: "hardswish",
    F.hardtanh: lambda min_val=-1.0, max_val=1.0, inplace=False: f"clamp:{min_val}:{max_val}",
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: f"leaky_relu:{negative_slope}",
    F.elu: lambda alpha=1.0, inplace=False: f"elu:{alpha}",
    F.gelu: lambda approximate="none": {"none": "gelu", "tanh": "gelu_tanh"}[approximate],
}
"""Each takes what follows the input in a call of that function, and gives Solvent's name for it."""
_PASSING = {*NAMERS, *ADDITIONS, operator.mul, torch.mul, "mul", F.dropout}
"""Besides layers, calls that are known to hand a gradient on to every input."""


def _bound(node: Node) -> dict[str, Any]:
    """By name, with the defaults. Empty for a function written in C++, and for a call that it would refuse."""
    try:
        found = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    except (TypeError, ValueError):
        return {}
    found.apply_defaults()
    return dict(found.arguments)


def written(node: Node) -> list[Any]:
    """The arguments that the call may change."""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    is_inplace = name.endswith("_") or (is_operator and name.startswith(("i", "set")))
    if isinstance(node.target, Chain):
        return list(leaves(node.args[2][:2]))
    if "batch_norm" in name or "instance_norm" in name or "embedding" in name or name == "backward":
        return [item for item in node.inputs if node.target not in BATCH_NORMS or item not in node.args[:1]]
    changed = node.inputs[:1] if is_inplace or _bound(node).get("inplace") or node.kwargs.get("inplace") else []
    return [*changed, *leaves(node.kwargs.get("out"))]


def _is_layer(node: Node) -> bool:
    return node.target in CONVOLUTIONS or node.target in BATCH_NORMS or isinstance(node.target, Chain)


def _is_fresh(item: Any) -> bool:
    """Whether it shares memory with nothing older."""
    if not isinstance(item, Node):
        return False
    return _is_layer(item) or (item.target in NAMERS and _is_fresh(item.args[0] if item.args else None))


def _origin(item: Any) -> Any:
    while isinstance(item, Node) and item.target in NAMERS and item.args:
        item = item.args[0]
    return item


def _nonlinearity(node: Node | None, source: Node) -> Nonlinearity | None:
    if node is None or node.target not in NAMERS or node.inputs != [source] or node.args[:1] != (source,):
        return None
    function, args, kwargs = function_of(node), node.args[1:], node.kwargs
    try:
        name = str(Activation.parse(NAMERS[node.target](*args, **kwargs)))
    except (TypeError, KeyError, UsageError):
        return None
    saves_result = name == "relu" or (name.startswith("leaky_relu") and "-" not in name and bool(written(node)))
    return Nonlinearity(name, lambda x: function(x, *args, **kwargs), saves_result)


class _Fuser:
    def __init__(self, nodes: list[Node], result: Any, counters: set[Variable]) -> None:
        self._output = Node(None, (result,))
        self._nodes, self._counters = dict.fromkeys(nodes), counters
        self._order, self._places = nodes, {node: place for place, node in enumerate(nodes)}
        self._users: dict[Any, list[Node]] = {}
        for node in (*nodes, self._output):
            for item in node.inputs:
                self._users.setdefault(item, []).append(node)

    def fused(self) -> list[Node]:
        counting = self._counting()
        for node in counting:
            del self._nodes[node]
        for node in self._order:
            if node in self._nodes and (node.target in CONVOLUTIONS or node.target in BATCH_NORMS):
                self._fuse_chain(node)
            elif node.target is F.group_norm or node.target is F.layer_norm:
                self._fuse_norm(node)
        if counting:  # not at the end, which a checkpoint's second run does not reach
            last = counting[-1]
            last.target, last.args = count_batches, tuple(node.args[0] for node in counting)
            self._nodes[last] = None
        return [each for node in self._order if node in self._nodes for each in self._with_bypass(node)]

    def _with_bypass(self, node: Node) -> list[Node]:
        """Lets a later chain get its input or residual from this one, whose backward kernel then adds that gradient."""
        if not (isinstance(node.target, Chain) and node.target.convolution and node.target.norm is F.batch_norm):
            return [node]
        x, place = node.args[0], self._places[node]
        users = self._users.get(x, []) if isinstance(x, Node | Variable) else []
        later = [user for user in users if isinstance(user.target, Chain) and self._places[user] > place]
        user = min(later, key=self._places.__getitem__, default=None)
        if user is None or not self._share_backward_pass(node, user):
            return [node]
        bypass = Node(list, ())
        view = Node(bypassed, (bypass, x))
        node.args += (bypass,)
        user.args = tuple(view if item == x else item for item in user.args)
        users.remove(user)
        return [bypass, node, view]

    def _share_backward_pass(self, first: Node, second: Node) -> bool:
        """Whether any gradient of `second` reaches `first` too, and no call in between may change their input.

        A bypass would tie independent branches together, such as two heads with a backward pass each.
        """
        start, joint, reached = self._places[first], self._only_user(second) or second, {first}
        for node in self._order[start + 1 : self._places[joint] + 1]:
            if node not in self._nodes:
                continue
            passes = _is_layer(node) or node.target in _PASSING or isinstance(node.target, NormChain)
            for item in [] if _is_layer(node) or node is joint else written(node):
                is_later = passes and _is_fresh(item) and self._places[_origin(item)] >= start
                if not is_later and item not in self._counters:
                    return False
            if passes and reached.intersection(node.inputs):
                reached.add(node)
        return second in reached or joint in reached

    def _counting(self) -> list[Node]:
        """The calls that count a batch norm's batches, if nothing else looks at the count."""
        calls = (users[0] for counter in self._counters if len(users := self._users.get(counter, [])) == 1)
        plain = (
            n for n in calls if n.target == "add_" and n.args[1:] == (1,) and not n.kwargs and n not in self._users
        )
        return sorted(plain, key=self._places.__getitem__)

    def _only_user(self, node: Node) -> Node | None:
        users = [user for user in self._users.get(node, ()) if not needs_only_rank(user)]
        return users[0] if len(users) == 1 and users[0] in self._nodes else None

    def _fuse_chain(self, head: Node) -> None:
        chain, layer, norm, residual = [head], (), (), None
        functions: dict[str, Any] = dict.fromkeys(("convolution", "norm", "addition", "activation"))

        def following() -> Node | None:
            user = self._only_user(chain[-1])
            return user if user and self._may_wait(chain, user) else None

        candidate: Node | None = head
        if head.target in CONVOLUTIONS:
            try:
                x, *layer = convolution_layer(CONVOLUTIONS[head.target][1])(*head.args, **head.kwargs)  # type: ignore[assignment]
            except TypeError:
                return
            functions["convolution"], candidate = head.target, following()
        # A synchronised norm has a collective between its passes, so it joins no convolution.
        if candidate and candidate.target in BATCH_NORMS[: 1 + (candidate is head)] and (given := _bound(candidate)):
            source, *norm = given.values()  # type: ignore[assignment]
            if candidate is head:
                x = source
            elif source is head:
                chain.append(candidate)
            else:
                return
            functions["norm"] = candidate.target
        elif candidate is head:
            return
        if (user := following()) and user.target in ADDITIONS and len(user.args) == 2 and not user.kwargs:
            is_first = user.args[1] is chain[-1]
            if user.args[is_first] is chain[-1] and not (is_first and written(user)):
                residual = user.args[not is_first]
                functions["addition"] = Addition(function_of(user), is_first, self._stays_unchanged(residual))
                chain.append(user)
        if activation := _nonlinearity(user := following(), chain[-1]):
            functions["activation"] = activation
            chain.append(user)  # type: ignore[arg-type]
        if len(chain) > 1:
            self._replace(chain, Chain(**functions), (x, tuple(layer), tuple(norm), residual))

    def _stays_unchanged(self, residual: Any) -> bool:
        """So it does if nothing else can reach it, or if PyTorch saves it too, and would complain of a change."""
        users = self._users.get(residual, []) if isinstance(residual, Node | Variable) else []
        is_private = len(users) == 1 and _is_fresh(residual) and _origin(residual) is residual
        return is_private or any(_is_layer(user) and user.args[:1] == (residual,) for user in users)

    def _fuse_norm(self, head: Node) -> None:
        if not (given := _bound(head)):
            return
        (x, *norm), chain, user = given.values(), [head], self._only_user(head)
        activation = None
        if head.target is F.group_norm and user and self._may_wait(chain, user):
            activation = _nonlinearity(user, head)
            chain += [user] * bool(activation)
        users = list(self._readers(chain[-1]))
        is_narrowed = len(users) == 1 and (users[0].target in CONVOLUTIONS or users[0].target is F.linear)
        weights = tuple(user.args[1] for user in users if user.target in CONVOLUTIONS and len(user.args) > 1)
        if len(weights) < len(users) or not all(isinstance(weight, Variable) for weight in weights):
            weights = ()
        if activation or is_narrowed:
            self._replace(chain, NormChain(head.target, activation, is_narrowed), (x, tuple(norm), weights))

    def _readers(self, node: Node) -> Iterator[Node]:
        """Its users, seen through permutations. Those behind one are given without their arguments."""
        for user in self._users.get(node, ()):
            if user.target in ("permute", torch.permute):
                yield from (Node(reader.target, ()) for reader in self._readers(user))
            else:
                yield user

    def _may_wait(self, chain: list[Node], user: Node) -> bool:
        """Whether the chain may run as late as `user`: no call in between changes what it reads, or sees it write."""
        start = self._places[chain[-1]]
        updated = {item for node in chain if node.target in BATCH_NORMS for item in written(node)}
        for node in self._order[start + 1 : self._places[user]]:
            if node not in self._nodes:
                continue
            if updated.intersection(node.inputs):
                return False
            statistics = node.target in BATCH_NORMS or isinstance(node.target, Chain)
            for item in written(node):
                is_state = isinstance(item, Variable) and (statistics or item in self._counters)
                is_own = is_state and not any(item in member.inputs for member in chain)
                if not is_own and not (_is_fresh(item) and self._places[_origin(item)] > start):
                    return False
        return True

    def _replace(self, chain: list[Node], target: Any, args: tuple[Any, ...]) -> None:
        """The last node becomes the whole chain, so that its users need no change."""
        *earlier, last = chain
        for node in chain:
            for item in node.inputs:
                with suppress(ValueError):
                    self._users[item].remove(node)
        for node in earlier:
            del self._nodes[node]
            for asking in self._users.pop(node):  # the input has the same rank
                asking.args = tuple(args[0] if item is node else item for item in asking.args)
                self._users.setdefault(args[0], []).append(asking)
        last.target, last.args, last.kwargs, last.layer = target, args, {}, chain[0].layer
        for item in last.inputs:
            self._users.setdefault(item, []).append(last)


def needs_only_rank(node: Node) -> bool:
    return asks_rank(node) or getattr(node.target, "__name__", "").startswith("_check_")


def fuse(nodes: list[Node], result: Any, counters: set[Variable]) -> list[Node]:
    """`counters` are the buffers in which batch norms count their batches."""
    return _Fuser(nodes, result, counters).fused()
