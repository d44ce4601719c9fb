"""The most GPU memory that the allocator reserves in a model's first steps, CUDA graphs included.

    python benchmarks/model_memory.py                  # the training workloads
    python benchmarks/model_memory.py deeplab_train

Each side starts with an empty allocator. Beside another side it could use the gaps in that one's memory for nothing.
"""

import argparse
import contextlib
import gc
import multiprocessing
from typing import Any

import torch
from timing import wall_ms
from workloads import WORKLOADS, instance_of, step_of

_SIDES, _STEPS = ("eager", "eager_last", "accelerate"), 6


def _reserved_mib(name: str, side: str, gpu: Any) -> int:
    """The first step does not count: cuDNN's search, and Solvent's checks, have memory of their own."""
    step = step_of(WORKLOADS[name], *instance_of(WORKLOADS[name]), side)
    gc.collect()
    torch.cuda.empty_cache()
    with gpu if side.startswith("eager") else contextlib.nullcontext():  # cuDNN times its kernels
        step()
        torch.cuda.empty_cache()
    with gpu:  # a model that had to share the GPU would not seem to wait for the host, and would not be replayed
        torch.cuda.reset_peak_memory_stats()
        for _ in range(_STEPS):
            wall_ms(step)
    return torch.cuda.max_memory_reserved() >> 20


def _measure(name: str, gpu: Any) -> None:
    torch.backends.cudnn.benchmark = True
    sizes = []
    for side in _SIDES:
        sizes.append(_reserved_mib(name, side, gpu))
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    print(f"| {name} | {' | '.join(map(str, sizes))} | {sizes[-1] / min(sizes[:-1]):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    names = parser.parse_args().names or [name for name, workload in WORKLOADS.items() if workload.trains]
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    print(f"| MiB | {' | '.join(_SIDES)} | ratio |\n{'|---' * 5}|", flush=True)
    context = multiprocessing.get_context("spawn")
    gpu = context.Lock()
    children = [context.Process(target=_measure, args=(name, gpu)) for name in names]
    for child in children:
        child.start()
    for child in children:
        child.join()


if __name__ == "__main__":
    main()
