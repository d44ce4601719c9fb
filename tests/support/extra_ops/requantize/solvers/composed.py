"""The test primitive in PyTorch's operators."""

from solvent.core.invoker import Plan
from solvent.core.solver import Solver


class Composed(Solver):
    """`fault`, if there is one, is given the inputs and the results by name before the results are stored."""

    def __init__(self, direction, fault=None):
        super().__init__(f"requantize.{'planted' if fault else 'composed'}.{direction}", direction)
        self.fault = fault

    def plan(self, problem, device, config):
        def run(inputs, outputs, workspace):
            given = problem.by_name(inputs) | dict(zip(problem.named_outputs, outputs, strict=True))
            for total in given.get("totals", ()):
                total.copy_(total.double() + given["scale"] * given["rate"])
            results = _converted(given["source"], given["scale"]) if outputs else {}
            if self.fault:
                self.fault(given, results)
            for name, result in results.items():
                given[name].copy_(result)

        return Plan(run)


def _converted(source, scale):
    wide = source.float()
    return {
        "scaled": (wide * scale).round().clamp(-128, 127),
        "negated": -wide.trunc(),
        "halved": wide / 2 if source.is_floating_point() else (wide / 2).round(),
        "log": wide.log(),
        "bucket": wide.abs().trunc() % 4,
    }


SOLVERS = [Composed("convert"), Composed("decay")]
