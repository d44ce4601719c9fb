"""The state of a thread that decides what a graph computes, kept so that the graph can run again elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from solvent.core.options import CURRENT, Options, applied, resolved


def for_graph(settings: Options) -> Options:
    """The settings of a graph's calls. The host's time does not count in choosing for them, unless replay is off."""
    return settings._replace(cuda_graphs=resolved(settings).cuda_graphs is not False)


class Modes(NamedTuple):
    settings: Options
    records_gradients: bool
    is_inference: bool
    autocasts: tuple[torch.dtype | None, ...]
    """Autocast's type on the CPU and on CUDA, or None where it is off."""

    @classmethod
    def current(cls) -> Modes:
        casts = [
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")
        ]
        return cls(CURRENT.get(), torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(casts))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Applies these modes to the block. Autocast caches no casts, as a CUDA graph must make its own."""
        with ExitStack() as stack:
            stack.enter_context(applied(self.settings))
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.records_gradients))
            for kind, dtype in zip(("cpu", "cuda"), self.autocasts, strict=True):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            yield
