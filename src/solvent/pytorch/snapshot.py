"""Undoes whatever a forward pass changes in a model."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from solvent.errors import UsageError
from solvent.runtime.torch_internals import forward_hooks_of, fsdp_root_restorer, local_shard


@contextmanager
def unchanged(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Restores attributes, the containers among them, tensors' values and random state.

    The tensors stay in place meanwhile. FSDP takes hold of them in its first forward pass, so copies must not stand in.
    """
    tables = [table for module in modules for table in _tables(module)]
    tensors = {id(each): each for table in tables for each in _items(table) if isinstance(each, Tensor)}
    if any(map(is_lazy, tensors.values())):
        raise UsageError("model has lazy layers; run it once first")
    values = [(memory, memory.clone()) for memory in map(_memory, tensors.values()) if memory is not None]
    contents, seed = list(map(copy.copy, tables)), random.getstate()
    # A forward pass of FSDP leaves parameters gathered for its backward pass.
    sharded: list[tuple[Any, list[int]]] = [
        (m, list(map(id, m.parameters()))) for m in modules if hasattr(m, "reshard") and hasattr(m, "unshard")
    ]
    # FSDP's first forward pass makes the outermost module that it meets the root, which is wrong for a submodule.
    restore_roots = fsdp_root_restorer(module for module, _ in sharded)
    gpus = {memory.device for memory, _ in values if memory.is_cuda}
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for module, before in reversed(sharded):
            if list(map(id, module.parameters())) != before:
                module.reshard()
        restore_roots()
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(content)
        with torch.inference_mode():
            for memory, value in values:
                if not torch.equal(memory, value):
                    memory.copy_(value)
        random.setstate(seed)


def _tables(module: nn.Module) -> list[Any]:
    plain = (list, dict, set, type(forward_hooks_of(module)))
    return [vars(module), *(each for each in vars(module).values() if type(each) in plain)]


def _items(table: Any) -> Any:
    return table.values() if isinstance(table, dict) else table


def _memory(tensor: Tensor) -> Tensor | None:
    """This rank's shard of the tensor, with a version counter of its own. None if it has no plain memory now."""
    local = local_shard(tensor)
    is_plain = type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided and not local.is_meta
    return local.data if is_plain and local.untyped_storage().nbytes() else None
