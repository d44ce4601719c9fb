"""Makes Solvent run its launches for the interpreter's device in Triton's interpreter, on CPU tensors."""

from dataclasses import replace
from unittest import mock

import torch
import triton.language as tl

from solvent.core.measure import verification
from solvent.ops.conv.solvers.transform import solver as transform
from solvent.runtime import tensor_map
from solvent.runtime.cuda_driver import Grid
from solvent.runtime.launch import Launch, Pointer, Scalar, _plain, leaves, map_leaves
from support import rnn_emulator
from support.helpers import is_interpreted


def _argument(value, parameter):
    """What the interpreter is given for one of a call's values."""
    if parameter is None:
        return None
    if isinstance(parameter, Scalar):
        return float(value)
    if value.dtype == torch.uint8:
        value = value[parameter.offset :].view(parameter.dtype)
    alignment = parameter.alignment if isinstance(parameter, Pointer) else tensor_map.ALIGNMENT
    assert value.data_ptr() % alignment == 0, f"a tensor is not aligned to the promised {alignment} bytes"
    return value if isinstance(parameter, Pointer) else tl.constexpr([parameter, value])


def interpret(launch, given):
    values = iter([_argument(*pair) for pair in zip(given, leaves(launch._per_call), strict=True)])
    per_call = map_leaves(lambda _: next(values), launch._per_call)
    launch.specialization.kernel[(launch._grid.programs,)](*per_call, *_plain(launch._arguments, tl.constexpr))


def install():
    prepare, refusal, check_case = Launch.prepare, Grid.refusal, verification.Checker._check_case
    has_tensor_cores, initialize = transform._has_tensor_cores, Launch.__init__

    def prepare_to_interpret(launch):
        """`Launch.run` stays as it is, since revisions hash it. The kernel runs where that would pick its tensors."""
        if not is_interpreted(launch.specialization.device):
            return prepare(launch)

        def pick_no_tensors(given):
            interpret(launch, given)
            return ()

        launch._tensors = pick_no_tensors
        launch._offsets, launch._scalars, launch._start = (), (), lambda addresses: None

    def launch_for_emulator(launch, kernel, device, *arguments, cluster=1, **options):
        """The emulator of the sm_90 kernels forms their clusters itself."""
        is_emulated = is_interpreted(device) and kernel.fn.__name__.startswith("sm90_")
        initialize(launch, kernel, device, *arguments, cluster=1 if is_emulated else cluster, **options)

    def check_once(checker, case, *rest):
        """The interpreter is slow and has no races, so each kind of data takes one run."""
        if is_interpreted(checker._device) and len(checker._cases) > 1 and not case.legal_poison:
            with mock.patch.object(verification, "_FINITE_POISON", [case.exact]):
                return check_case(checker, case, *rest)
        return check_case(checker, case, *rest)

    def without_arch(device):
        return replace(device, arch="") if is_interpreted(device) else device

    Launch.prepare, verification.Checker._check_case = prepare_to_interpret, check_once
    Launch.__init__ = launch_for_emulator
    # The interpreter runs programs one after another, and its device's BLAS calls run on the CPU.
    Grid.refusal = lambda grid, device: refusal(grid, without_arch(device))
    rnn_emulator.install()
    transform._has_tensor_cores = lambda device: has_tensor_cores(without_arch(device))
