"""Stands in for the instructions of `kernels.sm90` and the modules beside it in Triton's interpreter.

Warps are threads that run one at a time, each until it must wait. A TMA load lands at once, and a WGMMA reads its
operands as late as the chip may, so a stage that is released too early gives a wrong result. Shared memory starts as
NaN and is not swizzled, so the encoding of descriptors is left to the tests on a GPU.
"""

import functools
import threading
from dataclasses import dataclass

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from solvent.kernels import sm90, sm90_gather, sm90_registers, sm90_shared, sm90_wgmma
from solvent.runtime import tensor_map

BASE = 1024


def _int(value):
    if isinstance(value, tl.tensor):
        return int(value.handle.data.item())
    return int(getattr(value, "value", value))


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _spread(mask, like):
    return np.broadcast_to(mask.handle.data, like.handle.data.shape)


def _are_pairs(addresses, size):
    """Whether the rows of a piece that are 8 apart are aligned neighbours."""
    upper, lower = addresses.handle.data.reshape(4, 2, 8, -1).swapaxes(0, 1)
    return ((upper % (2 * size) == 0) & (lower == upper + size)).all()


@dataclass
class Barrier:
    count: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, awaited_bytes=0):
        self.arrived += arrivals
        self.awaited_bytes += awaited_bytes
        assert self.arrived <= self.count
        if self.arrived == self.count and not self.awaited_bytes:
            self.arrived, self.phase = 0, self.phase ^ 1


@dataclass
class Program:
    place: tuple
    memory: np.ndarray
    barriers: dict
    parts: list


class Warps(threading.Thread):
    def __init__(self, model, count, function, arguments):
        super().__init__(daemon=True)
        self.model, self.count, self.body = model, count, lambda: function(*arguments)
        self.may_run, self.is_ready, self.is_done = threading.Semaphore(0), lambda: True, False
        self.error, self.pending_mma, self.copies = None, None, [[]]
        self.stored_runs = []
        self.has_synced = False

    def run(self):
        self.may_run.acquire()
        try:
            self.body()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self.model.paused.release()


class Model:
    def __init__(self):
        self.paused, self.memory, self.barriers = threading.Semaphore(0), None, {}
        self.cluster = []

    def shared_memory(self, size):
        if self.memory is None:
            self.memory = np.full((BASE + _int(size)) // 2, np.nan, np.float32)  # an element for every two bytes
        return tl.full((), BASE, tl.int32)

    def mbarrier_init(self, address, count, arrivals):
        new = {_int(address) + 8 * i: Barrier(_int(arrivals)) for i in range(_int(count))}
        assert len(new) <= 128
        assert self.barriers.keys().isdisjoint(new)
        self.barriers |= new

    def fill_ones(self, address, size, dtype):
        self.memory[_int(address) // 2 :][: _int(size) // 2] = 1

    def fence_proxy_async(self):
        pass

    def specialize(self, consumer, count, producers, warps, arguments, cluster=1, producer_registers=0):
        """The programs of a cluster run together, once its last has come here."""
        if not isinstance(producers, tuple | tl.tuple):
            producers = [functools.partial(producers, tl.constexpr(i)) for i in range(len(warps))]
        parts = [Warps(self, _int(size), producer, arguments) for size, producer in zip(warps, producers, strict=False)]
        parts += [Warps(self, 4, consumer, (tl.constexpr(i), *arguments)) for i in range(_int(count))][::-1]
        self.cluster.append(Program(interpreter_builder.grid_idx, self.memory, self.barriers, parts))
        try:
            if len(self.cluster) == _int(cluster):
                self._run()
        finally:
            self.memory, self.barriers = None, {}
            self.cluster = self.cluster[: len(self.cluster) % _int(cluster)]

    def _run(self):
        parts = [(program, part) for program in self.cluster for part in program.parts]
        for _, part in parts:
            part.start()
        while running := [(program, part) for program, part in parts if not part.is_done]:
            program, part = next((pair for pair in running if pair[1].is_ready()), (None, None))
            assert part, "the warps wait for each other"
            interpreter_builder.grid_idx, self.memory, self.barriers = program.place, program.memory, program.barriers
            part.may_run.release()
            self.paused.acquire()
            if part.error:
                raise part.error

    def cluster_sync(self):
        part = threading.current_thread()
        part.has_synced = True
        part.is_ready = lambda: all(each.has_synced for program in self.cluster for each in program.parts)
        self._pause(part)

    def send_vectors(self, addresses, values, barrier, ranks):
        ranks = np.broadcast_to(ranks.handle.data, values.handle.data.shape)
        for rank in np.unique(ranks):
            program, chosen = self.cluster[rank], ranks == rank
            assert not all(part.is_done for part in program.parts)
            program.memory[addresses.handle.data[chosen] // 2] = values.handle.data[chosen]
            program.barriers[_int(barrier)].update(0, -4 * chosen.sum())

    def _reached(self, programs):
        """This program, or all of its cluster, of which none may have ended."""
        if _int(programs) == 1:
            return [self]
        assert len(self.cluster) == _int(programs)
        assert not any(all(part.is_done for part in program.parts) for program in self.cluster)
        return self.cluster

    def mbarrier_wait(self, barrier, phase):
        barrier, phase, part = self.barriers[_int(barrier)], _int(phase), threading.current_thread()
        if barrier.phase == phase:
            part.is_ready = lambda: barrier.phase != phase
            self._pause(part)

    def _pause(self, part):
        self.paused.release()
        part.may_run.acquire()

    def mbarrier_arrive(self, barrier, programs=1):
        if _int(barrier):
            part = threading.current_thread()
            for program in self._reached(programs):
                program.barriers[_int(barrier)].update(part.count)
            part.is_ready = lambda: True
            self._pause(part)  # the producers refill at once

    def mbarrier_expect_tx(self, barrier, size):
        count = threading.current_thread().count
        self.barriers[_int(barrier)].update(count, count * _int(size))

    def prefetch(self, mapped):
        pass

    def tma_prefetch(self, mapped, corner, shifts):
        pass

    def tma_load(self, mapped, corner, shifts, target, barrier, programs=1):
        view, tensor = mapped.value
        corner, size, target = [*map(_int, corner)], view.dtype.itemsize, _int(target)
        assert all(stride % tensor_map.ALIGNMENT == 0 for stride in (*view.byte_strides, corner[0] * size))
        assert max(view.box) <= tensor_map.MAX_BOX
        assert target % (8 * view.row_bytes if view.is_swizzled else 128) == 0
        if view.im2col:
            places = _im2col_places(view, corner, [*map(_int, shifts)])
        else:
            grid = np.indices(view.box[::-1])[::-1]
            places = [start + index for start, index in zip(corner, grid, strict=True)]
        places = np.broadcast_arrays(*places)
        inside = np.all([(place >= 0) & (place < size) for place, size in zip(places, view.shape, strict=True)], 0)
        offsets = sum(place * stride for place, stride in zip(places, view.strides, strict=True)) * inside
        values = tensor.detach().as_strided((int(offsets.max()) + 1,), (1,))[torch.from_numpy(offsets)].float().numpy()
        values = np.where(inside, values, 0).flatten()
        for program in self._reached(programs):
            program.memory[target // 2 + np.arange(len(values)) * (size // 2)] = values
            program.barriers[_int(barrier)].update(0, -len(values) * size)

    def transpose(self, address, squares, row_bytes):
        side = _int(row_bytes) // 2
        values = self.memory[_int(address) // 2 :][: _int(squares) * side**2].reshape(-1, side, side)
        values[:] = values.swapaxes(1, 2).copy()

    def transpose_words(self, address, squares):
        values = self.memory[_int(address) // 2 :: 2][: _int(squares) * 32**2].reshape(-1, 32, 32)
        values[:] = values.swapaxes(1, 2).copy()

    def copy_transposed(self, sources, targets):
        read, written = (each.handle.data.T.reshape(-1, 8, 1) // 2 + np.arange(8) for each in (sources, targets))
        self.memory[written] = self.memory[read].swapaxes(1, 2)

    def stage_indices(self, rows, columns, vector, lanes, warps):
        return tuple(_tensor(np.arange(_int(size), dtype=np.int32), tl.int32) for size in (rows, columns))

    def swizzled(self, offsets, row_bytes):
        return offsets

    def load_shared(self, addresses, dtype, vector=0):
        return _tensor(self.memory[addresses.handle.data // 2], tl.float32).to(getattr(dtype, "value", dtype))

    def store_shared(self, addresses, start, size, values):
        offsets = addresses - start
        live = ((offsets >= 0) & (offsets < size)).handle.data
        self.memory[addresses.handle.data[live] // 2] = values.to(tl.float32).handle.data[live]

    def store_vectors(self, addresses, values, vector):
        self.memory[addresses.handle.data // 2] = values.to(tl.float32).handle.data

    def store_transposed(self, address, piece):
        row, column = np.indices((64, 32))
        self.memory[_int(address) // 2 + 64 * column + (row ^ column % 8 * 8)] = piece.to(tl.float32).handle.data

    def store_pairs(self, addresses, piece, mask, are_neighbours):
        places, size = addresses.handle.data, piece.dtype.primitive_bitwidth // 8
        live = np.broadcast_to(mask.handle.data, places.shape)
        if _int(are_neighbours):
            assert (live[:, ::2] == live[:, 1::2]).all()
            assert ((places[:, ::2] % (2 * size) == 0) & (places[:, 1::2] == places[:, ::2] + size))[live[:, ::2]].all()
        self.memory[places[live] // 2] = piece.to(tl.float32).handle.data[live]

    def _run_of(self, pointer, size, address):
        """The pointers of a bulk copy, and its places in shared memory."""
        assert _int(size) > 0
        assert _int(pointer) % 16 == _int(size) % 16 == _int(address) % 16 == 0
        itemsize = pointer.dtype.element_ty.primitive_bitwidth // 8
        index = np.arange(1 << _int(size).bit_length()) % (_int(size) // itemsize)  # a tensor is a power of two long
        pointers = pointer.handle.data + (index * itemsize).astype(np.uint64)
        return _tensor(pointers, pointer.dtype), (_int(address) + index * itemsize) // 2

    def load_run(self, pointer, size, target, barrier):
        pointers, places = self._run_of(pointer, size, target)
        self.memory[places] = tl.load(pointers).to(tl.float32).handle.data
        self.barriers[_int(barrier)].update(0, -_int(size))

    def store_run(self, pointer, size, source):
        """The store reads its data as late as the chip may let it."""
        threading.current_thread().stored_runs.append(self._run_of(pointer, size, source))

    def wait_for_stored_runs(self):
        stores = threading.current_thread().stored_runs
        while stores:
            pointers, places = stores.pop()
            tl.store(pointers, _tensor(self.memory[places], tl.float32).to(pointers.dtype.element_ty))

    def copy_async(self, addresses, pointers, mask, size):
        """The copy lands as late as the chip may let it."""
        itemsize, part = pointers.dtype.element_ty.primitive_bitwidth // 8, threading.current_thread()
        for i in range(_int(size) // itemsize):
            places = (addresses.handle.data + i * itemsize) // 2
            self.memory[places] = np.nan
            part.copies[-1].append((places, tl.load(pointers + i, mask, 0).to(tl.float32).handle.data))

    def commit_copies(self):
        threading.current_thread().copies.append([])

    def wait_for_copies(self, pending):
        groups = threading.current_thread().copies
        while len(groups) > _int(pending) + 1:
            for places, values in groups.pop(0):
                self.memory[places] = values

    def load_vectors(self, addresses, pointers, exists, mask):
        itemsize, live = pointers.dtype.element_ty.primitive_bitwidth // 8, _spread(mask, addresses)
        assert not (addresses.handle.data[live] % 16).any()
        assert not (pointers.handle.data[live] % 16).any()
        for i in range(16 // itemsize):
            values = tl.load(pointers + i, mask & exists, 0).to(tl.float32)
            self.memory[(addresses.handle.data[live] + i * itemsize) // 2] = values.handle.data[live]

    def arrive_when_loaded(self, barrier):
        self.barriers[_int(barrier)].update(32 * threading.current_thread().count)

    def store_elements(self, addresses, values, in_pairs):
        assert not _int(in_pairs) or _are_pairs(addresses, values.dtype.primitive_bitwidth // 8)
        self.memory[addresses.handle.data // 2] = values.to(tl.float32).handle.data

    def copy_out(self, pointers, addresses, mask, size):
        dtype, live = pointers.dtype.element_ty, _spread(mask, addresses)
        assert not (addresses.handle.data[live] % _int(size)).any()
        assert not (pointers.handle.data[live] % _int(size)).any()
        for i, offset in enumerate(range(0, _int(size), dtype.primitive_bitwidth // 8)):
            values = self.memory[(addresses.handle.data + offset) // 2 * live]
            tl.store(pointers + i, _tensor(values, tl.float32).to(dtype), mask)

    def gathered_wgmma(self, acc, addresses, masks, offsets, b_address, b, depth, dtype, at_once):
        depth, size = _int(depth), dtype.value.primitive_bitwidth // 8
        right = _places(_int(b_address), b, acc[0].handle.data.shape[1] * len(acc) // len(addresses), depth, size)
        terms, left = np.arange(depth), []
        columns = terms % 8 if size == 2 else terms % 4 * 2 + terms % 8 // 4
        for i, first in enumerate(addresses):
            assert len(masks) or _are_pairs(first, size)
            values = self.memory[(first.handle.data[:, columns] + np.repeat([0, *map(_int, offsets)], 8)[:depth]) // 2]
            left.append(np.where(masks[i].handle.data[:, :1], values, 0) if len(masks) else values)
        return self.wgmma_wait(self._start_mma(acc, lambda: [values @ self.memory[right].T for values in left]))

    def store_runs(self, pointers, sizes, addresses):
        for i in np.flatnonzero(sizes.handle.data > 0):
            pointer = tl.tensor(TensorHandle(pointers.handle.data[i : i + 1], pointers.dtype), pointers.dtype)
            self.store_run(pointer, sizes.handle.data[i], addresses.handle.data[i])

    def computed_here(self, values, natural):
        return values

    def rectified(self, values, slope):
        z, slope = values.to(tl.float32).handle.data, getattr(slope, "value", slope)
        return _tensor(np.maximum(z, z * np.float32(slope) if slope else 0), tl.float32).to(values.dtype)

    def zeros(self, pieces, columns):
        return tuple(_tensor(np.zeros((64, _int(columns)), np.float32), tl.float32) for _ in range(_int(pieces)))

    def wgmma(self, acc, a_address, a, b_address, b, blocks, depth, dtype, skipped=0):
        blocks, depth, size = _int(blocks), _int(depth), dtype.value.primitive_bitwidth // 8
        columns = acc[0].handle.data.shape[1] * len(acc) // blocks
        assert columns <= 256
        left = [
            _places(_int(a_address) + i * 64 * depth * size, a, 64, depth, size)[:, _int(skipped) :]
            for i in range(blocks)
        ]
        right = _places(_int(b_address), b, columns, depth, size)[:, _int(skipped) :]
        return self._start_mma(acc, lambda: [self.memory[rows] @ self.memory[right].T for rows in left])

    def _start_mma(self, acc, products):
        def pending_mma():
            for piece, part in zip(acc, np.split(np.hstack(products()), len(acc), 1), strict=True):
                piece.handle.data += part

        self.wgmma_wait(acc)
        threading.current_thread().pending_mma = pending_mma
        return acc

    def wgmma_through_registers(self, acc, a_addresses, term_bytes, is_swizzled, b_address):
        starts = [addresses.handle.data[:, :1] for addresses in a_addresses]
        assert not _int(is_swizzled) or (np.diff(np.reshape(starts, (-1, 2, 8)), axis=1) == 4).all()
        left = [(start + _int(term_bytes) * np.arange(32)) // 2 for start in starts]
        right = _places(_int(b_address), (128, False, 1024, 0), 32 * len(acc) // len(starts), 32, 4)
        parts = np.hstack([self.memory[rows] @ self.memory[right].T for rows in left])
        for piece, part in zip(acc, np.split(parts, len(acc), 1), strict=True):
            piece.handle.data += part
        return acc

    def wgmma_unaligned(self, acc, a_address, a_offsets, first, end, b_address, depth, dtype):
        terms, columns = np.arange(_int(depth)), acc[0].handle.data.shape[1] * len(acc) // len(a_offsets)
        assert _int(first) <= 16
        kept = (terms >= _int(first)) & (terms < _int(end))
        left = [(_int(a_address) + offsets.handle.data[:, :1]) // 2 + terms for offsets in a_offsets]
        right = self.memory[_places(_int(b_address), (128, False, 1024, 0), columns, len(terms), 2)]
        parts = np.hstack([np.where(kept, self.memory[rows], 0) @ right.T for rows in left])
        for piece, part in zip(acc, np.split(parts, len(acc), 1), strict=True):
            piece.handle.data += part
        return acc

    def wgmma_of_words(self, acc, addresses, masks, across_rows, b_address, b, blocks, dtype):
        blocks, size, products = _int(blocks), dtype.value.primitive_bitwidth // 8, []
        for address, mask in zip(addresses, masks, strict=True):
            assert not (address.handle.data % 4).any()
            halves = np.arange(4 // size)
            kept = mask.handle.data[:, :8, None] >> 16 * halves & 1
            words = np.where(kept, self.memory[address.handle.data[:, :8, None] // 2 + halves], 0)
            if _int(across_rows):
                products.append(words.reshape(4, 2, 8, 8, 2).transpose(0, 4, 2, 1, 3).reshape(64, 16))
            else:
                products.append(words[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(64, -1))
        left, columns = [np.hstack(products[i::blocks]) for i in range(blocks)], acc[0].shape[1] * len(acc) // blocks
        right = self.memory[_places(_int(b_address), b, _int(columns), left[0].shape[1], size)]
        for piece, part in zip(acc, np.split(np.hstack([rows @ right.T for rows in left]), len(acc), 1), strict=True):
            piece.handle.data += part
        return acc

    def store_row_pairs(self, pointers, piece, mask):
        addresses, live = (values.handle.data.reshape(4, 2, 8, -1) for values in (pointers, mask))
        assert (live[:, 0] == live[:, 1]).all()
        assert ((addresses[:, 0] % 8 == 0) & (addresses[:, 1] == addresses[:, 0] + 4))[live[:, 0]].all()
        tl.store(pointers, piece, mask)

    def wgmma_wait(self, acc):
        part = threading.current_thread()
        if part.pending_mma:
            part.pending_mma()
        part.pending_mma = None
        return acc

    def for_memory(self, piece, rows_fastest, vector):
        return piece

    def interleaved(self, even, odd):
        return _tensor(np.stack([even.handle.data, odd.handle.data], 2).reshape(64, -1), even.dtype)

    def widened(self, piece):
        return piece.to(tl.float32)

    def converted(self, values, other):
        return values

    def like(self, values, other):
        return values

    def thread_numbers(self):
        return _tensor(np.arange(128, dtype=np.int32), tl.int32)

    def indices(self, piece):
        return tuple(_tensor(np.arange(size, dtype=np.int32), tl.int32) for size in piece.handle.data.shape)


def _im2col_places(view, corner, shifts):
    """The places of an im2col box: the pixels run on from the corner through rows and images."""
    index = corner[-1]
    for axis, start, shift, size in [*zip(view.im2col, corner[1:], shifts, view.shape[1:], strict=False)][::-1]:
        assert axis.is_possible(size, shift, len(shifts))
        assert shift >= 0
        assert start in range(axis.first, axis.first + axis.count * axis.step, axis.step)
        index = index * axis.count + (start - axis.first) // axis.step
    index = index + np.arange(view.box[1])[:, None]
    places = [corner[0] + np.arange(view.box[0])]
    for axis, shift in zip(view.im2col, shifts, strict=True):
        index, position = np.divmod(index, axis.count)
        places.append(axis.first + position * axis.step + shift)
    return [*places, index]


def _places(address, matrix, count, depth, size):
    row_bytes, transposed, group_stride, block_stride = map(_int, matrix)
    i, k = np.arange(count)[:, None], np.arange(depth)
    if transposed:
        offsets = (
            k // 8 * group_stride + k % 8 * row_bytes + i * size // row_bytes * block_stride + i * size % row_bytes
        )
    else:
        offsets = i // 8 * group_stride + (i % 8 + k * size // row_bytes * 64) * row_bytes + k * size % row_bytes
    return (address + offsets) // 2


def install():
    modules = sm90, sm90_gather, sm90_registers, sm90_shared, sm90_wgmma
    model = Model()
    for name in (name for name in vars(Model) if not name.startswith("_")):
        module = next(module for module in modules if hasattr(module, name))
        assert getattr(module, name).__triton_builtin__

        def instruction(*arguments, name=name):
            return getattr(model, name)(*arguments)

        instruction.__triton_builtin__ = True
        setattr(module, name, instruction)
    return model
