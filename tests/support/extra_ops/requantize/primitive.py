"""The reference of the test primitive."""

from solvent.core.primitive import ValidRange
from solvent.framework.named_primitive import NamedPrimitive, Reference

from .problem import RequantizeProblem


class Requantize(NamedPrimitive):
    name = "requantize"
    problem_type = RequantizeProblem
    elementwise = True
    self_test = ()

    def adjust(self, problem, name, flat, exact, generator):
        if name == "scale":  # large enough that `scaled` saturates
            flat.fill_(1.7)
        elif name == "source":
            values = flat.double() * (100 if flat.is_floating_point() else 1)
            values[::7] = 0
            flat.copy_(values)

    def valid_range(self, problem, name):
        return ValidRange(0, 3) if name == "bucket" else None

    def reference(self, problem, given):
        step = given["scale"] * given["rate"]
        results = {"totals": [Reference(total + step, 2.0) for total in given.get("totals", ())]}
        if problem.direction == "decay":
            return results
        source = given["source"].double()
        product, log = source * given["scale"], source.log()
        return results | {
            "scaled": Reference(product.clamp(-128, 127), product.abs()),
            "negated": Reference(-source.trunc()),
            "halved": Reference(source / 2),
            "log": Reference(log, 4 * log.abs() + 4),
            "bucket": Reference(source.abs().trunc() % 4),
        }


PRIMITIVE = Requantize()
