"""Times whole models with default settings: eager PyTorch, `accelerate`, torch.compile and Solvent's backend.

    python benchmarks/models.py results.jsonl                                # all workloads and sides
    python benchmarks/models.py results.jsonl resnet50_train --sides eager,accelerate
    python benchmarks/models.py results.jsonl --table                        # of an earlier run

Each workload gets a process. They compile side by side, and are then timed one at a time.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import statistics
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import gpu_ms, median_wall_ms, wall_ms
from torch._inductor import cudagraph_trees
from workloads import SIDES, WORKLOADS, Step, Workload, instance_of, step_of

_WARM_STEPS, _KERNELS_SHOWN, _GRACE_SECONDS = 6, 25, 50
_WEIGHED = ("eager", "eager_last", "accelerate")
"""The sides whose memory is measured."""


def _memory(workload: Workload, side: str, gpu: Any) -> dict[str, int]:
    """The most that the allocator reserves after the first step, CUDA graphs included.

    The side is alone in its process, as it could otherwise use the gaps in another's memory for nothing.
    """
    step = step_of(workload, *instance_of(workload), side)
    _empty_cache()
    with gpu if side.startswith("eager") else contextlib.nullcontext():  # cuDNN times its kernels in eager's first step
        step()
        _empty_cache()
    with gpu:  # on a shared GPU a model would not seem to wait for the host, and would not be replayed
        torch.cuda.reset_peak_memory_stats()
        for _ in range(_WARM_STEPS):
            wall_ms(step)
    pooled = sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
    return {"reserved_mib": torch.cuda.max_memory_reserved() >> 20, "graph_pools_mib": pooled >> 20}


def _empty_cache() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _postpone_cuda_graphs(is_timing: threading.Event) -> None:
    """Inductor takes a pool on a graph's first run, and the GPU cannot hold those of all workloads at once."""
    original = cudagraph_trees.cudagraphify_impl

    def postponed(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
        graphed = original(model, *args, **kwargs)
        return lambda inputs: (graphed if is_timing.is_set() else model)(inputs)

    cudagraph_trees.cudagraphify_impl = postponed


def _load_libraries() -> None:
    """So that no other process waits meanwhile."""
    for dtype in (torch.float16, torch.float32):
        layer = torch.nn.Conv2d(64, 64, 3, device="cuda", dtype=dtype)
        layer(layer.weight.detach().requires_grad_()).sum().backward()
        torch.optim.SGD(layer.parameters())


def _prepare(name: str, sides: list[str], gpu: Any, deadline: float, rows: dict[str, Any]) -> dict[str, Step]:
    """Each side's step after its first run."""
    workload, steps, results = WORKLOADS[name], {}, []
    _load_libraries()
    for side in sides:
        try:
            rows[side] = _memory(workload, side, gpu) if side in _WEIGHED else {}
        except torch.OutOfMemoryError:  # the other workloads share the GPU
            rows[side] = {"error": traceback.format_exc()}
        _empty_cache()
    model, x = instance_of(workload)
    for side in (side for side in sides if time.time() < deadline):
        try:
            step = step_of(workload, model, x, side)
            results[1:] = [step().float().cpu()]
            rows[side]["distance"] = float((results[-1] - results[0]).norm() / results[0].norm())
            steps[side] = step
        except Exception:
            rows[side]["error"] = traceback.format_exc()
        torch.cuda.empty_cache()
    return steps


def _time(prepared: dict[str, Step], rows: dict[str, Any]) -> None:
    steps = {}
    for side, step in prepared.items():
        try:
            for _ in range(_WARM_STEPS):
                wall_ms(step)
            steps[side] = step
        except Exception:
            rows[side]["error"] = traceback.format_exc()
    for side, ms in median_wall_ms(steps).items():
        rows[side]["wall_ms"] = ms
    for side in (side for side in steps if "graphs" not in side):
        kernels = gpu_ms(steps[side])
        shown = {kernel[:200]: round(ms, 3) for kernel, ms in kernels.most_common(_KERNELS_SHOWN)}
        rows[side] |= {"gpu_ms": kernels.total(), "kernels": shown}


def _measure(name: str, sides: list[str], path: Path, deadline: float, gpu: Any, compiled: Any) -> None:
    torch.backends.cudnn.benchmark = True
    _postpone_cuda_graphs(is_timing := threading.Event())
    rows: dict[str, Any] = {}
    start = time.monotonic()
    try:
        prepared = _prepare(name, sides, gpu, deadline, rows)
        print(f"{name} is compiled after {time.monotonic() - start:.0f} s", flush=True)
    finally:
        with contextlib.suppress(threading.BrokenBarrierError):  # another process may have died
            compiled.wait(max(0, deadline - time.time()) + _GRACE_SECONDS)
    with gpu, path.open("a") as file:
        is_timing.set()
        _time(prepared, rows)
        print(json.dumps({"name": name, "device": torch.cuda.get_device_name(), **rows}), file=file)
    os._exit(0)  # at once, which frees its memory for the next


def _figures(result: dict[str, Any]) -> dict[str, float | None]:
    def of(field: str, *sides: str) -> float | None:
        return min((result[side][field] for side in sides if field in result.get(side, {})), default=None)

    def over(a: float | None, b: float | None) -> float | None:
        return a and b and a / b

    eager, ours = of("wall_ms", "eager", "eager_last"), of("wall_ms", "accelerate")
    compiled, backend = of("gpu_ms", "compile"), of("gpu_ms", "backend")
    graphs = of("wall_ms", "compile_graphs"), of("wall_ms", "backend_graphs")
    memory = over(of("reserved_mib", "accelerate"), of("reserved_mib", "eager", "eager_last"))
    return {
        **{"eager wall": eager, "accelerate wall": ours, "speed": over(eager, ours)},
        **{"wall / GPU": over(ours, of("gpu_ms", "accelerate")), "memory": memory},
        **{"compile GPU": compiled, "backend GPU": backend, "GPU speed": over(compiled, backend)},
        **{"compile wall": graphs[0], "backend wall": graphs[1], "wall speed": over(*graphs)},
        "default wall speed": over(of("wall_ms", "compile"), of("wall_ms", "backend")),
    }


def table(path: Path) -> str:
    """Times are in milliseconds. The compiled wall times are with reduce-overhead, unless they say default."""
    results = {result["name"]: result for result in map(json.loads, path.read_text().splitlines())}
    rows = {name: _figures(results[name]) for name in WORKLOADS if name in results}
    columns = {column: [row[column] for row in rows.values()] for column in next(iter(rows.values()))}
    rows["geometric mean"] = {
        column: statistics.geometric_mean(values) if "speed" in column and all(values) else None
        for column, values in columns.items()
    }
    cells = [[name, *(f"{value:.2f}" if value else "" for value in row.values())] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in (["", *columns], ["---"] * (len(columns) + 1), *cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="gets a JSON object for each workload")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--table", action="store_true", help="only print the results")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds after which no further side is compiled")
    given = parser.parse_intermixed_args()
    names, sides = given.names or list(WORKLOADS), given.sides.split(",")
    if unknown := (set(names) - WORKLOADS.keys()) | (set(sides) - set(SIDES)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if not given.table:
        # The processes share the cores while they compile.
        os.environ.update(OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="3", LOCAL_WORLD_SIZE=str(len(names) // 2))
        context = multiprocessing.get_context("spawn")
        shared = given.results, time.time() + given.timeout, context.Lock(), context.Barrier(len(names))
        children = [context.Process(target=_measure, args=(name, sides, *shared)) for name in names]
        for child in children:
            child.start()
        for child in children:
            child.join()
    print(table(given.results))


if __name__ == "__main__":
    main()
