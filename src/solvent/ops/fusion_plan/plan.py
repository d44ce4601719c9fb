"""`solvent.FusionPlan`: builds a sequence of operators, binds a call's tensors to it, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from solvent.activations.spec import Activation
from solvent.core.calls import below_autograd, eager, frozen, is_differentiating, is_traced, materialized
from solvent.core.dispatch.choice import Choice
from solvent.core.dispatch.selection import select
from solvent.core.dlpack import imported
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import real
from solvent.framework.dispatch import call, writes
from solvent.framework.vendor_solver import copy_as
from solvent.ops.batch_norm.problem import RUNNING, SAVED
from solvent.ops.fusion_plan.arguments import PlanStep, problem_of
from solvent.ops.fusion_plan.problem import FusionProblem, Key, naming_operator, unique_names
from solvent.ops.fusion_plan.solvers.composed import Parts
from solvent.runtime.device import describe
from solvent.runtime.precision import convolution_modes

Sizes = int | Sequence[int]
_FACTORS = ("alpha", "beta")


class PlanPart(NamedTuple):
    operators: tuple[str, ...]
    solver: str
    config: str
    problem: str


class Explanation(NamedTuple):
    """The solvers that run one call of a plan. The call is `fused` if any of its parts has several operators."""

    fused: bool
    solver: str
    source: str
    problem: str
    parts: tuple[PlanPart, ...]


class FusionPlan:
    """A sequence of operators, which runs fused where a kernel exists, and else one operator at a time.

    Each method adds an operator and returns the plan. A call takes the input and then the operators' tensors, by
    position or by their names in `arguments`. Numbers such as `eps` may be given again there, by name. A name that
    an earlier operator has gets a count: `weight`, `weight2`.
    """

    def __init__(self) -> None:
        self._steps: tuple[PlanStep, ...] = ()
        self._numbers: dict[Key, float] = {}
        self._names: tuple[str, ...] = ("input",)

    def __repr__(self) -> str:
        return f"<FusionPlan: {' + '.join(step.method for step in self._steps) or 'empty'}>"

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of a call's tensors, in order."""
        return self._names

    def convolution(
        self, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *, alpha: float = 1.0
    ) -> Self:
        """`alpha` times the convolution with `weight`, in one to three dimensions."""
        return self._add(PlanStep("convolution", ("weight",), frozen((stride, padding, dilation, groups))), alpha=alpha)

    def bias(self) -> Self:
        """Adds `bias`, which has an element for each channel."""
        return self._add(PlanStep("bias", ("bias",)))

    def residual(self, *, beta: float = 1.0) -> Self:
        """Adds `beta` times `residual`."""
        return self._add(PlanStep("residual", ("residual",)), beta=beta)

    def batch_norm(
        self, *, training: bool = False, per_activation: bool = False, eps: float = 1e-5, momentum: float = 0.1
    ) -> Self:
        """Batch norm. Takes `scale`, `shift`, `running_mean` and `running_var`.

        Training updates the last two unless they are None, and adds `saved_mean` and `saved_invstd` to the results.
        """
        step = PlanStep("batch_norm", ("scale", "shift", *RUNNING), (bool(per_activation), bool(training)))
        return self._add(step, eps=eps, momentum=momentum) if training else self._add(step, eps=eps)

    def activation(self, name: str = "relu") -> Self:
        """An activation that `functional.activation` takes, such as "silu" or "leaky_relu:0.2"."""
        return self._add(PlanStep("activation", (), (self._checked("activation", name),)))

    def batch_norm_backward(self, *, per_activation: bool = False) -> Self:
        """Batch norm's gradient in training.

        Takes `scale`, `shift`, `saved_mean` and `saved_invstd`, and adds `dscale` and `dshift` to the results.
        Neighbouring backward operators are added in the order of their forward pass, as in MIOpen. The first also
        takes that pass's input, `forward_input`, before its other tensors.
        """
        tensors = (*self._forward_input(), "scale", "shift", *SAVED)
        return self._add(PlanStep("batch_norm_backward", tensors, (bool(per_activation),)))

    def activation_backward(self, name: str = "relu") -> Self:
        """The gradient of `activation`. See `batch_norm_backward` for the order and `forward_input`."""
        options = (self._checked("activation_backward", name),)
        return self._add(PlanStep("activation_backward", self._forward_input(), options))

    def __call__(self, *tensors: Tensor | None, **named: Tensor | float | None) -> Any:
        """The result; or a tuple of it and the operators' other results. Autograd does not record it."""
        if is_dynamo_compiling():
            return eager(lambda: self(*tensors, **named))
        given, arguments, numbers = self._bind(tensors, named)
        return call(_resolve, given, arguments, *numbers)

    def explain(self, *tensors: Tensor | None, **named: Tensor | float | None) -> Explanation:
        """What a call with these arguments runs now. It selects and compiles as the call would, but does not run."""
        given, (steps, scaled, *_), _ = self._bind(tensors, named)
        given = [materialized(t) if isinstance(t, Tensor) else imported(t) for t in given]
        choice = _choose(steps, given, scaled, CURRENT.get())[1]
        run, chosen = choice.invoker.run, choice.chosen.solution
        assert isinstance(run, Parts)
        parts = tuple(
            PlanPart(tuple(steps[each.at].method for each in part.nodes), s.solver.id, str(s.config), str(s.problem))
            for part, s in zip(run.parts, (each.chosen.solution for each in run.choices()), strict=True)
        )
        is_fused = any(len(part.operators) > 1 for part in parts)
        return Explanation(is_fused, chosen.solver.id, choice.chosen.source, str(chosen.problem), parts)

    def _checked(self, method: str, name: str) -> str:
        with naming_operator(len(self._steps), method):
            return str(Activation.parse(name))

    def _forward_input(self) -> tuple[str, ...]:
        return () if self._steps and self._steps[-1].method.endswith("backward") else ("forward_input",)

    def _add(self, step: PlanStep, **numbers: float) -> Self:
        at = len(self._steps)
        with naming_operator(at, step.method):
            self._numbers = self._numbers | {(at, name): _number(value, name) for name, value in numbers.items()}
        self._steps += (step,)
        self._names = ("input", *unique_names((i, name) for i, each in enumerate(self._steps) for name in each.tensors))
        return self

    def _bind(self, tensors: Sequence[Any], named: Mapping[str, Any]) -> tuple[Sequence[Any], tuple[Any, ...], Any]:
        """A call's tensors, its plain arguments and its numbers."""
        numbers = self._numbers
        if named or len(tensors) != len(self._names) or not self._steps:
            tensors, numbers = self._match(tensors, named)
        scaled = tuple([at for (at, name), value in numbers.items() if value != 1 and name in _FACTORS])
        return tensors, (self._steps, scaled, tuple(numbers), convolution_modes()), numbers.values()

    def _match(self, tensors: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], dict[Key, float]]:
        if not self._steps:
            raise UsageError("the plan has no operator")
        keys = dict(zip(unique_names(self._numbers), self._numbers, strict=True))
        given, numbers = dict(zip(self._names, tensors, strict=False)), dict(self._numbers)
        usage = f"the plan takes {', '.join(self._names)}" + f", and by name {', '.join(keys)}" * bool(keys)
        if len(tensors) > len(self._names):
            raise TypeError(f"{usage}, but got {len(tensors)} arguments by position")
        for name, value in named.items():
            if name in keys:
                numbers[keys[name]] = _number(value, name)
            elif name in given or name not in self._names:
                raise TypeError(f"{usage}, but got {name}" + " twice" * (name in given))
            else:
                given[name] = value
        if missing := [name for name in self._names if name not in given and not name.startswith(RUNNING)]:
            raise TypeError(f"{usage}, but lacks {', '.join(missing)}")
        return [given.get(name) for name in self._names], numbers


def _number(value: Any, name: str) -> float:
    number = real(value, name)
    if name.startswith("eps") and not number >= 0:
        raise UsageError(f"{name} must not be negative, but is {number}")
    return number


def _choose(
    steps: Sequence[PlanStep], tensors: Sequence[Any], scaled: Sequence[int], settings: Options
) -> tuple[FusionProblem, Choice]:
    if is_traced():
        raise UsageError("a plan cannot be traced or run on fake tensors; the functions can")
    problem = problem_of(steps, tensors, scaled)
    return problem, select(problem, describe(tensors[0].device), settings)


def _updated(steps: Sequence[PlanStep], *_: Any) -> dict[int, str]:
    """The running statistics that a call updates in place, by their positions among its tensors."""
    tensors = enumerate(((step, name) for step in steps for name in step.tensors), 1)
    return {
        i: name for i, (step, name) in tensors if step.method == "batch_norm" and step.options[1] and name in RUNNING
    }


@writes(_updated)
def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    steps, scaled, numbers, _ = arguments
    problem, choice = _choose(steps, tensors, scaled, settings)
    keys = [*problem.keyed_inputs][:1] + [(at, name) for at, step in enumerate(steps) for name in step.tensors]
    names, count = unique_names(keys), len(keys)
    indices = [[*keys, *numbers].index(key) for key in (*problem.keyed_inputs, *problem.keyed_scalars)]
    # Parameters and statistics have one shape, layout and type only.
    mismatched = {i: spec for i, spec in enumerate(problem.inputs) if TensorSpec.of(tensors[indices[i]]) != spec}
    written_back, is_single = [i for i in problem.updated if i in mismatched], len(problem.outputs) == 1

    def run(*given: Any) -> Any:
        if is_differentiating(*given[:count]):
            _refuse_gradients(names, given)
        inputs = [given[index] for index in indices]
        for i, spec in mismatched.items():
            inputs[i] = inputs[i].reshape(spec.shape)
            if TensorSpec.of(inputs[i]) != spec or i in written_back:
                inputs[i] = copy_as(inputs[i], spec)
        outputs = choice.run(inputs)
        for i in written_back:
            with below_autograd():
                given[indices[i]].copy_(inputs[i].reshape(given[indices[i]].shape))
        return outputs[0] if is_single else tuple(outputs)

    return run, choice.cacheable


def _refuse_gradients(names: Sequence[str], tensors: Sequence[Any]) -> None:
    wanting = (name for name, tensor in zip(names, tensors, strict=False) if getattr(tensor, "requires_grad", False))
    cause = next((f"{name} requires a gradient" for name in wanting), "forward mode is on")
    raise UsageError(
        f"{cause}, but autograd cannot follow a plan; call it under torch.no_grad(), or use solvent.functional"
    )
