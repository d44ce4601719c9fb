"""Connects a function's named arguments to the flat list of inputs that an invoker takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from solvent.core.calls import below_autograd
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.dispatch import Run, runner
from solvent.framework.vendor_solver import copy_as
from solvent.runtime import launch

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(names: Sequence[str], wanted: Iterable[str]) -> Picker:
    """Returns a function that takes values in the order of `names`, and gives the `wanted` ones as a sequence.

    The names are looked up here, once, so that a warm call runs no Python loop.
    """
    return launch.picker(list(map(names.index, wanted)))


def bind(problem: Problem, tensors: Sequence[Any], settings: Options) -> tuple[Run, bool]:
    """Like `runner`, for input tensors whose layouts may differ from the problem's.

    A problem has only one layout for a parameter or a statistic. Any other is copied, and copied back if it is updated.
    None stands for a tensor that does not exist yet, and will have the problem's layout.
    """
    given = {i: tensor for i, tensor in enumerate(tensors[: len(problem.inputs)]) if tensor is not None}
    run, cacheable = runner(problem, next(iter(given.values())).device, settings)
    copied = {i: problem.inputs[i] for i, tensor in given.items() if TensorSpec.of(tensor) != problem.inputs[i]}
    if not copied:
        return run, cacheable
    written_back = copied.keys() & problem.updated

    def on_copies(inputs: Sequence[Any]) -> Tensors:
        with below_autograd():
            copies = [copy_as(item, copied[i]) if i in copied else item for i, item in enumerate(inputs)]
        outputs = run(copies)
        for i in written_back:
            with below_autograd():
                inputs[i].copy_(copies[i])
        return outputs

    return on_copies, cacheable
