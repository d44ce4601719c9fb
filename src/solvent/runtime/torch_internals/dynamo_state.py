"""Dynamo's process-wide state while it captures for `accelerate`. Afterwards all is as the user had it."""

from __future__ import annotations

import gc
import logging
import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations
from torch._dynamo import pgo, symbolic_convert, utils

from solvent.runtime.collector import COLLECTOR_PAUSED
from solvent.runtime.torch_internals import replaced_calls, string_comparisons
from solvent.runtime.torch_internals.graph_breaks import breaking_where_eager_differs
from solvent.runtime.torch_internals.upsampling_autocast import upsampling_under_autocast

log = logging.getLogger("solvent")

_SETTINGS = {
    # By default Dynamo misses hooks that come later, and a parameter whose type, layout or flags change in place.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_fsdp_guards": False,
    # The graph runs under eager autograd, so DDP overlaps as it is, and the user's own backward code runs as written.
    "optimize_ddp": False,
    "capture_autograd_function": False,
    "specialize_float": True,
    "allow_unspec_int_on_nn_module": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "nested_graph_breaks": False,
    "allow_rnn": False,
    "trace_numpy": False,
    "error_on_recompile": False,
    "recompile_limit": 256,
    "run_gc_after_compile": False,
    "invalidate_compile_context_weakrefs": True,  # or `torch.utils.swap_tensors` would refuse the parameters
}
_NOISY = "torch._dynamo", "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"
_compiling = threading.local()


@torch.compiler.assume_constant_result
def is_our_capture() -> bool:
    return getattr(_compiling, "is_active", False)


@contextmanager
def own_state(sizes: Any) -> Iterator[Callable[[], list[Any]]]:
    """Applies Solvent's state of Dynamo, whose lock the caller holds. Yields a function that lists the graph breaks.

    `sizes` is the history from which Dynamo tells which sizes vary.
    """
    known = len(utils.graph_break_reasons)
    with ExitStack() as stack:
        # A trace makes millions of objects, and collecting meanwhile would take a quarter of its time.
        stack.enter_context(COLLECTOR_PAUSED)
        stack.callback(gc.collect, 0)  # its cycles hold the model
        stack.enter_context(torch._dynamo.config.patch(_SETTINGS))
        stack.enter_context(mock.patch.object(pgo, "_CODE_STATE", sizes))
        stack.enter_context(mock.patch.dict(symbolic_convert.compare_op_handlers, string_comparisons(lambda _: True)))
        variable, trace_call = replaced_calls(lambda _: True)
        stack.enter_context(mock.patch.object(variable, "call_function", trace_call))
        # PyTorch 2.11 divides a pool's sizes the same way, but with a branch that needs a graph for each remainder.
        stack.enter_context(mock.patch.object(_meta_registrations, "div_rtn", operator.floordiv, create=True))
        stack.enter_context(breaking_where_eager_differs())
        stack.enter_context(upsampling_under_autocast())
        stack.enter_context(mock.patch.object(_compiling, "is_active", True, create=True))
        stack.callback(utils.graph_break_reasons.__delitem__, slice(known, None))
        if not log.isEnabledFor(logging.INFO):  # Dynamo's complaints are about a compilation that nobody asked for
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for logger in map(logging.getLogger, _NOISY):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield lambda: utils.graph_break_reasons[known:]
