"""MIOpen's numbers for activations."""

from __future__ import annotations

from collections.abc import Sequence

from solvent.activations.spec import Activation
from solvent.errors import UsageError
from solvent.miopen.driver.flags import Values

_MODES = (
    "identity",
    "sigmoid",
    "tanh:{}:{}",
    "relu",
    "softplus",
    "abs",
    "power:{}:{}:{}",
    "clamp:0:{}",
    "leaky_relu:{}",
    "elu:{}",
    "clamp:{}:{}",
)


def read_activation(values: Values, mode: str, parameters: Sequence[str]) -> Activation:
    """Reads MIOpen's number or Solvent's name from the flag `mode`. Numbers after a name outrank `parameters`."""
    text, numbers = values.text(mode), [values.number(name) for name in parameters]
    if not text[:1].isalpha():
        return Activation.parse(_MODES[values.integer(mode, 0, len(_MODES) - 1)].format(*numbers, 1))
    activation = Activation.parse(text)
    if text != activation.name:
        return activation
    flags = zip(parameters, numbers, activation.numbers, strict=False)
    chosen = [number if name in values.given else default for name, number, default in flags]
    return Activation.parse(":".join([text, *map(str, chosen)]))


def fused_activation(values: Values) -> Activation | None:
    activation = read_activation(values, "activ_mode", ("activ_alpha", "activ_beta"))
    if not activation.can_fuse:
        raise UsageError(f"{values.name('activ_mode')}: {activation.name} cannot be fused; 'solvent activ' runs it")
    return None if activation.name == "identity" else activation
