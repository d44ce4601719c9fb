"""Stands in for the persistent RNN kernel's instructions in Triton's interpreter.

Programs are threads that run one at a time, each until it waits for a row that another has not written yet.
"""

import functools
import inspect
import threading

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, TensorHandle, interpreter_builder

from solvent.ops.rnn.solvers import cluster_instructions, instructions
from solvent.ops.rnn.solvers.cluster_kernel import rnn_cluster
from solvent.ops.rnn.solvers.persistent_kernel import rnn_persistent
from solvent.runtime.launch import Launch
from support.helpers import is_interpreted

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def _plain(value):
    return getattr(value, "value", value)


def _number(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else _plain(value)


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _stacked(tensors):
    return np.stack([tensor.handle.data for tensor in tensors], -1)


def _unstacked(data, dtype):
    return tuple(_tensor(np.ascontiguousarray(column), dtype) for column in data.T)


class Program(threading.Thread):
    def __init__(self, body, paused, index, programs):
        super().__init__(daemon=True)
        self.body, self.paused, self.may_run = body, paused, threading.Semaphore(0)
        self.index, self.programs, self.received = index, programs, None
        self.error, self.is_done, self.published, self.shared = None, False, 0, None

    def wait_until(self, condition):
        while not condition():
            self.paused.release()
            self.may_run.acquire()

    def run(self):
        self.may_run.acquire()
        try:
            self.body()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self.paused.release()


def _run_together(body, count):
    paused = threading.Semaphore(0)
    programs = []
    programs += [Program(body, paused, index, programs) for index in range(count)]
    interpreter_builder.set_grid_dim(count, 1, 1)
    for program in programs:
        program.start()
    while running := [(index, program) for index, program in enumerate(programs) if not program.is_done]:
        progress = [(program.published, program.is_done) for program in programs]
        for index, program in running:
            interpreter_builder.set_grid_idx(index, 0, 0)
            program.may_run.release()
            paused.acquire()
            if program.error:
                raise program.error
        assert progress != [(each.published, each.is_done) for each in programs], "the programs wait for each other"


def _launch(function, *arguments, grid, warmup):
    kernel = function.rewrite()

    def all_programs(**named):
        _run_together(functools.partial(kernel, **named), grid[0])

    functools.update_wrapper(all_programs, kernel).__signature__ = inspect.signature(kernel)
    GridExecutor(all_programs, function.arg_names, (1,))(*arguments)


def _gathered(addresses, live, dtype):
    handles = TensorHandle(addresses, tl.pointer_type(dtype)), TensorHandle(live, tl.int1)
    return interpreter_builder.create_masked_load(*handles, None, None, None, False).data


def _load(pointers, live):
    """Words by thread and vector."""
    starts = pointers.handle.data[:, None] + np.arange(live.shape[1], dtype=np.uint64) * instructions.STRIP_BYTES
    assert not (starts % 16).any()
    addresses = starts[..., None] + np.arange(0, 16, 4, dtype=np.uint64)
    return _gathered(addresses, np.repeat(live[..., None], 4, -1), tl.int32)


def _to_tf32(bits):
    return np.where(np.isnan(bits.view(np.float32)), np.int32(0x7FFFE000), (bits + 0x1000) & -0x2000)


def load_weights(pointers, first, last, vectors, step):
    size, words = pointers.dtype.element_ty.primitive_bitwidth // 8, 4 * _plain(vectors)
    places = (np.arange(words // 4)[:, None] * instructions.STRIP_BYTES // size + np.arange(16 // size)).flatten()
    addresses = pointers.handle.data[:, None] + (places * _plain(step) * size).astype(np.uint64)
    live = (first.handle.data[:, None] <= places) & (places < last.handle.data[:, None])
    data = _gathered(addresses, live, tl.int16 if size == 2 else tl.int32)
    return _unstacked(data.view(np.int32) if size == 2 else _to_tf32(data), tl.int32)


def load_vectors(pointers, vectors):
    words = _load(pointers, np.ones((len(pointers.handle.data), _plain(vectors)), bool))
    return _unstacked(words.reshape(len(words), -1), tl.int32)


def await_vectors(words, pointers, mask):
    data, program = _stacked(words).reshape(-1, len(words) // 4, 4), threading.current_thread()
    element = np.int16 if pointers.dtype.element_ty.primitive_bitwidth == 16 else np.int32
    live = mask.handle.data[:, None] != 0
    while (missing := (data.view(element) == -1).any(-1) & live).any():
        data[missing] = _load(pointers, missing)[missing]
        if ((data.view(element) == -1).any(-1) & live).any():
            program.paused.release()
            program.may_run.acquire()
    return _unstacked(data.reshape(len(data), -1), tl.int32)


def publish(pointers, values, mask):
    if pointers.dtype.element_ty == tl.float32:
        values = _tensor(_to_tf32(values.handle.data.view(np.int32)).view(np.float32), tl.float32)
    else:
        bits = values.to(pointers.dtype.element_ty).to(tl.int16, bitcast=True)
        bits = _tensor(np.where(np.isnan(values.handle.data), np.int16(0x7FFF), bits.handle.data), tl.int16)
        values = bits.to(pointers.dtype.element_ty, bitcast=True)
    tl.store(pointers, values, mask)
    threading.current_thread().published += 1


def prefetch(pointers, mask):
    tl.load(pointers, mask)


def multiply(acc, weights, first, words, dtype):
    def strips(tensors):
        """By warp, row, quarter of the row, vector, strip and element."""
        numbers = torch.from_numpy(_stacked(tensors)).view(TYPES[_plain(dtype).name]).float()
        return numbers.view(-1, 8, 4, len(words) // 4, len(tensors) // len(words), 16 // TYPES[dtype.name].itemsize)

    start = 4 * _plain(first)
    factors = [strip[i + j] for i in range(start, start + len(words), 4) for strip in weights for j in range(4)]
    products = torch.einsum("wrqvse,wnqve->wrns", strips(factors), strips(words)[..., 0, :])
    by_thread = products.reshape(-1, 2, len(acc) // 2).mT.flatten(1)
    return _unstacked(_stacked(acc) + by_thread.numpy(), tl.float32)


def is_among_first(threads):
    return 1


def pause(cycles):
    pass


def shared_memory(size):
    threading.current_thread().shared = np.full(_plain(size) // 4, np.nan, np.float32)
    return 0


def store_sums(addresses, acc):
    for i, sums in enumerate(acc):
        threading.current_thread().shared[addresses.handle.data // 4 + i // 2 * 16 + i % 2] = sums.handle.data


def load_sum(addresses, count, stride):
    places = addresses.handle.data[:, None] + np.arange(_plain(count)) * _plain(stride)
    return _tensor(threading.current_thread().shared[places // 4].sum(1), tl.float32)


class Cluster:
    """Barriers count the bytes that have come, and those of their finished phases."""

    def set_up(rows, size, barriers, threads):
        program = threading.current_thread()
        program.shared[: _plain(size) // 4] = 0
        program.received, program.phases = {}, {}
        program.published += 1
        program.wait_until(lambda: all(each.received is not None for each in program.programs))

    def receive(barrier, phase, size):
        program, barrier = threading.current_thread(), _number(barrier)
        done = program.phases[barrier] = program.phases.get(barrier, 0) + 1
        assert _number(phase) == (done - 1) % 2
        program.wait_until(lambda: program.received.get(barrier, 0) >= done * _plain(size))
        assert program.received[barrier] == done * _plain(size)

    def load_vectors(addresses, vectors):
        places = addresses.handle.data[:, None, None] // 4 + 16 * np.arange(_plain(vectors))[:, None] + np.arange(4)
        return _unstacked(threading.current_thread().shared.view(np.int32)[places.reshape(len(places), -1)], tl.int32)

    def send(values, lanes, addresses, barrier, ranks, programs, dtype):
        program, count, kind = threading.current_thread(), _plain(programs), TYPES[_plain(dtype).name]
        elements, threads = 16 // kind.itemsize, np.arange(len(lanes.handle.data))
        vectors = values.handle.data[(threads // 32 * 32 + lanes.handle.data)[:, None] + 2 * np.arange(elements)]
        words = torch.from_numpy(vectors).to(kind).view(torch.int32).numpy()
        for rank, other in enumerate(program.programs[program.index // count * count :][:count]):
            mine = ranks.handle.data == rank % elements if count > elements else ranks.handle.data == rank
            assert not other.is_done
            other.shared.view(np.int32)[addresses.handle.data[mine, None] // 4 + np.arange(4)] = words[mine]
            other.received[_number(barrier)] = other.received.get(_number(barrier), 0) + 16 * mine.sum()
        program.published += 1


def install():
    plan = Launch.__init__

    def plan_as_resident(launch, kernel, device, *arguments, **options):
        if kernel in (rnn_persistent, rnn_cluster) and is_interpreted(device):
            options |= {"cooperative": False, "cluster": 1}  # which are refused where programs run in turn
        plan(launch, kernel, device, *arguments, **options)

    Launch.__init__ = plan_as_resident
    for name, value in vars(instructions).items():
        if getattr(value, "__triton_builtin__", False):
            globals()[name].__triton_builtin__ = True
            setattr(instructions, name, globals()[name])
    for name in ("set_up", "receive", "load_vectors", "send"):
        setattr(cluster_instructions, name, getattr(Cluster, name))
    for kernel in (rnn_persistent, rnn_cluster):
        kernel.run = functools.partial(_launch, kernel)
