"""Stands in for CUDA graphs on the CPU, so that the logic of replaying is tested without a GPU.

A capture notes each operator with its very tensors, and then undoes what it wrote. A replay runs the operators again on
those tensors, so it has fixed addresses and runs no Python of the model's. Memory is not reused, as it is in a pool.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from solvent.pytorch.cuda_graphs import cuda


class Graph(list):
    def replay(self):
        with torch.inference_mode(), torch._C._DisableAutocast():
            for function, args, kwargs, results in self:
                for old, new in zip(results, tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.graphs, self.overwritten = [Graph()], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | kwargs
        for each in function._schema.arguments:
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running"):
                tensors = [t.data for t in tree_leaves(given.get(each.name)) if isinstance(t, torch.Tensor)]
                self.overwritten += [(tensor, tensor.clone()) for tensor in tensors]
        result = function(*args, **kwargs)
        if not (torch.Tag.inplace_view in function.tags or "empty" in function.name()):
            kept = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, tree_leaves(result)))
            self.graphs[-1].append((function, *kept))
        return result


@contextlib.contextmanager
def capturing(device, pool, min_bytes):
    with torch.random.fork_rng([]), Capture() as capture:
        yield capture.graphs, lambda: capture.graphs.append(Graph())
    for tensor, value in reversed(capture.overwritten):
        tensor.copy_(value)


@contextlib.contextmanager
def rng_state_set_to(state, device):
    with torch.random.fork_rng([]):
        torch.set_rng_state(state)
        yield


class CallTimer(contextlib.nullcontext):
    def __enter__(self):
        return self

    def host_share(self):
        return 1.0


def install(monkeypatch):
    replacements = {
        "has_graphs": lambda device: device.type == "cpu",
        "context": lambda device: device,
        "random_state": lambda device: torch.get_rng_state(),
        "allocated_bytes": lambda device: 0,
        "rng_state_set_to": rng_state_set_to,
        "warmup": contextlib.nullcontext,
        "capturing": capturing,
        "CallTimer": CallTimer,
    }
    for name, value in replacements.items():
        monkeypatch.setattr(cuda, name, value)
