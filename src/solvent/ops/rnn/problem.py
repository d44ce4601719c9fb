"""The problem of a recurrent layer, or of a stack of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem_lines import Line, TensorList, check_spec

FORWARD, BACKWARD, WEIGHTS = "fwd", "bwd", "wrw"
GATES = {"lstm": ("i", "f", "g", "o"), "gru": ("r", "z", "n"), "tanh": ("h",), "relu": ("h",)}
"""Each cell's gates, in PyTorch's order."""
PARAMETERS = ("w_ih", "w_hh", "b_ih", "b_hh", "w_hr")
"""A side's parameters, in PyTorch's order."""
MAX_LAYERS = 1024
_MIOPEN_GATES = {"lstm": ("i", "f", "o", "g"), "gru": ("z", "r", "n")}
_ALSO_SAVED = {"lstm": ("c",), "gru": ("hn", "h")}
_ROW_MULTIPLE, _CHECKED_STEPS = 32, 64


@dataclass(frozen=True)
class RnnProblem(NamedProblem):
    """x is [steps, batch, input], or a packed sequence's [rows, input]. A row is one sample at one step.

    `fwd` gives y, the final states, and for each side and row the blocks of `saved`. `bwd` gives the gradients of x and
    of the initial states, and those of the gates before their activations, from which `wrw` gives the parameters'.

    A layer has a side for each direction in time, and each parameter is a list with a tensor for each side. In a stack,
    every layer has these tensors, with its number after their names.
    """

    primitive: ClassVar[str] = "rnn"
    directions: ClassVar = (FORWARD, BACKWARD, WEIGHTS)
    choices: ClassVar = {"cell": GATES}
    math_modes: ClassVar = ("tf32",)

    direction: str
    x: TensorSpec
    cell: str
    hidden: int
    layers: int = 1
    projection: int = 0
    """The size to which an LSTM projects its hidden state, if it does."""
    packed_steps: int = 0
    packed_batch: int = 0
    """For packed rows, the input `offsets` gives the first row of each step, and then the number of rows."""
    bidirectional: bool = False
    bias: bool = False
    skips_input: bool = False
    """Whether the first layer adds x to every gate as it is, with no `w_ih`."""
    miopen_order: bool = False
    """Whether the gates lie in MIOpen's order, which swaps two of PyTorch's."""
    constant_input: bool = False
    """Whether `bwd` leaves out the gradient of x."""
    tf32: bool = False
    deterministic: bool = False

    def canonicalize(self) -> None:
        x, steps, batch = self.x, self.packed_steps, self.packed_batch
        if len(x.shape) not in (2, 3) or (not self.is_packed and (steps or batch)):
            raise UsageError(f"x={x} must be steps x batch x input, or rows x input with packed_steps and packed_batch")
        if self.is_packed and (steps < 1 or batch < 1 or not steps + batch - 1 <= self.rows <= steps * batch):
            raise UsageError(f"{self.rows} rows do not fit packed_steps={steps} and packed_batch={batch}")
        rules = (
            (self.hidden < 1 or self.projection < 0, "hidden must be positive, and projection not negative"),
            (not 1 <= self.layers <= MAX_LAYERS, f"layers must be from 1 to {MAX_LAYERS}"),
            (self.projection and self.cell != "lstm", "only an LSTM has a projection"),
            (self.skips_input and x.shape[-1] != self.hidden, "a skipped input must have the hidden size"),
            (self.tf32 and x.dtype != torch.float32, "tf32 applies to fp32 only"),
        )
        for is_broken, complaint in rules:
            if is_broken:
                raise UsageError(complaint)
        self.set(x=self._dense(*x.shape), constant_input=self.constant_input and self.direction == BACKWARD)
        self.set(miopen_order=self.miopen_order and self.cell in _MIOPEN_GATES)
        check_spec("saved", self._per_row(self.saved_size))

    @property
    def is_packed(self) -> bool:
        return len(self.x.shape) == 2

    @property
    def steps(self) -> int:
        return self.packed_steps if self.is_packed else self.x.shape[0]

    @property
    def batch(self) -> int:
        return self.packed_batch if self.is_packed else self.x.shape[1]

    @property
    def rows(self) -> int:
        return self.x.shape[0] if self.is_packed else self.steps * self.batch

    @property
    def sides(self) -> int:
        """The second side is the reverse one."""
        return 1 + self.bidirectional

    @property
    def state_size(self) -> int:
        return self.projection or self.hidden

    @property
    def gates(self) -> tuple[str, ...]:
        return (_MIOPEN_GATES if self.miopen_order else GATES)[self.cell]

    @property
    def gate_size(self) -> int:
        """The size of all gates together."""
        return len(self.gates) * self.hidden

    @property
    def saved_blocks(self) -> tuple[str, ...]:
        """What `saved` holds, in blocks of the hidden size. First come the gates, after their activations.

        Then `c` or `h` is the state before the step, `hn` the recurrent part of n, and `m` h before its projection.
        """
        return *self.gates, *_ALSO_SAVED.get(self.cell, ()), *("m",) * bool(self.projection)

    @property
    def saved_size(self) -> int:
        return len(self.saved_blocks) * self.hidden

    @property
    def recurrent_gradient(self) -> str:
        """The name of the gradient of the product with `w_hh`. Only in a GRU is it not that of the gates."""
        return "drecurrent" if self.cell == "gru" else "dgates"

    def _dense(self, *shape: int) -> TensorSpec:
        return TensorSpec.dense(shape, self.x.dtype)

    def _per_row(self, size: int) -> TensorSpec:
        return self._dense(self.sides, self.rows, size)

    def _each_side(self, *shape: int) -> TensorList:
        return (self._dense(*shape),) * self.sides

    @functools.cached_property
    def each_layer(self) -> list[Self]:
        if self.layers == 1:
            return [self]
        first, x = replace(self, layers=1), self._dense(*self.x.shape[:-1], self.sides * self.state_size)
        return [first, *[replace(first, x=x, skips_input=False, constant_input=False)] * (self.layers - 1)]

    @property
    def layer_order(self) -> range:
        """The numbers of the layers, in the order in which they run."""
        return range(self.layers)[:: -1 if self.direction == BACKWARD else 1]

    def name_in_stack(self, name: str, layer: int) -> str:
        """This problem's name for a tensor of one of its layers. A layer's x is the y of the one before."""
        if self.layers == 1 or name == "offsets":
            return name
        if name == "x" and layer:
            return f"y_l{layer - 1}"
        if name == "dy" and layer < self.layers - 1:
            return f"dx_l{layer + 1}"
        base, bracket, side = name.partition("[")
        return f"{base}_l{layer}{bracket}{side}"

    def tensors(self) -> tuple[Specs, Specs]:
        inputs, outputs = dict[str, Any](), dict[str, Any]()
        for number, layer in enumerate(self.each_layer):
            for merged, own in zip((inputs, outputs), layer._layer_tensors(), strict=True):
                merged |= {self.name_in_stack(name, number): spec for name, spec in own.items()}
        return {name: spec for name, spec in inputs.items() if name not in outputs}, outputs

    def _layer_tensors(self) -> tuple[Specs, Specs]:
        gates, state, is_gru = self.gate_size, self.state_size, self.cell == "gru"
        x, y = self.x, self._dense(*self.x.shape[:-1], self.sides * state)
        offsets = TensorSpec.dense((self.steps + 1,), torch.int64) if self.is_packed else None
        h = self._dense(self.sides, self.batch, state)
        c = self._dense(self.sides, self.batch, self.hidden) if self.cell == "lstm" else None
        weights = {
            "w_ih": () if self.skips_input else self._each_side(gates, x.shape[-1]),
            "w_hh": self._each_side(gates, state),
            "w_hr": self._each_side(state, self.hidden) if self.projection else (),
        }
        biases = dict.fromkeys(("b_ih", "b_hh"), self._each_side(gates) if self.bias else ())
        parameters = {name: (weights | biases)[name] for name in PARAMETERS}
        saved = self._per_row(self.saved_size)
        changes = {
            "dgates": self._per_row(padded(gates)),
            "drecurrent": self._per_row(padded(gates)) if is_gru else None,
            "dprojected": self._per_row(padded(state)) if self.projection else None,
        }
        if self.direction == FORWARD:
            outputs = {"y": y, "h_n": h, "c_n": c, "saved": saved}
            return {"x": x, "offsets": offsets, "h_0": h, "c_0": c, **parameters}, outputs
        if self.direction == BACKWARD:
            outputs = {"dx": None if self.constant_input else x, "dh_0": h, "dc_0": c, **changes}
            return {"dy": y, "dh_n": h, "dc_n": c, "offsets": offsets, "saved": saved, **weights}, outputs
        kept = {"x": None if self.skips_input else x, "saved": saved if self.projection else None}
        kept |= {"offsets": offsets, "y": y, "h_0": h}
        return changes | kept, {f"d{name}": specs for name, specs in parameters.items()}

    @property
    def flops(self) -> int:
        inputs = sum(each.x.shape[-1] for each in self.each_layer if not (each.skips_input or each.constant_input))
        recurrent = self.gate_size * self.state_size + self.projection * self.hidden
        return 2 * self.sides * self.rows * (self.gate_size * inputs + self.layers * recurrent)

    @property
    def is_slow_to_check(self) -> bool:
        return self.steps > _CHECKED_STEPS

    def halved(self) -> Self | None:
        if self.steps < 8:
            return None
        steps = self.steps // 2
        if not self.is_packed:
            return replace(self, x=self._dense(steps, *self.x.shape[1:]))
        rows = max(steps + self.batch - 1, self.rows * steps // self.steps)
        return replace(self, x=self._dense(rows, self.x.shape[1]), packed_steps=steps)

    @property
    def type_word(self) -> str:
        return "tf32" if self.tf32 else super().type_word

    def line_values(self) -> dict[str, Any]:
        return super().line_values() | {"tf32": None}

    @classmethod
    def from_line(cls, line: Line) -> Self:
        return cls(**cls.read(line, tf32=None), tf32=line.kind == "tf32")


def padded(size: int) -> int:
    """The length of a row that a step's GEMM reads. Zeros fill it up to a multiple of 64 bytes."""
    return (size + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE * _ROW_MULTIPLE
