"""Stands in for `kernels.warp`'s instructions in Triton's interpreter.

A register is a tensor with an element for each thread, so all warps run in step. Shared memory therefore notes which
warp has used each place since the last barrier, and a race between two warps is an error. So is reading a place that
nothing has written.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _interpreter

from solvent.kernels import warp

_SHARED_BYTES, _NOBODY, _SEVERAL = 227 * 1024, -1, 99


def _plain(value):
    return getattr(value, "value", value)


def _register(data):
    dtype = tl.float32 if data.dtype == np.float32 else tl.int32
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, [len(data)]))


def _registers(halves, dtype=tl.int32):
    """The registers that hold each thread's row of 16-bit values."""
    words = np.ascontiguousarray(halves).view(np.int32) if halves.shape[1] > 1 else halves.astype(np.int32)
    return tuple(
        _register(word.view(np.float32 if _plain(dtype) == tl.float32 else np.int32)) for word in words.T.copy()
    )


def _floats(halves, dtype):
    if _plain(dtype) == tl.float16:
        return halves.view(np.float16).astype(np.float32)
    return (halves.astype(np.uint32) << 16).view(np.float32)


class Model:
    def _each(self, value):
        data = value.handle.data if isinstance(value, tl.tensor) else np.int32(_plain(value))
        return np.broadcast_to(data, self.warp.shape)

    def _halves(self, values):
        return np.stack([self._each(value) for value in values], 1).view(np.uint16)

    def _places(self, address, size):
        address, size = self._each(address), _plain(size)
        assert not (address % size).any()
        return address[:, None] // 2 + np.arange(size // 2)

    def _matrix_places(self, address, count, transposed):
        rows = self._places(address, 16).reshape(-1, 4, 8, 8)[:, :count]
        rows = rows.swapaxes(2, 3) if transposed else rows
        return rows.reshape(-1, count, 32, 2).swapaxes(1, 2).reshape(-1, 2 * count)

    def _read(self, places):
        warps = self.warp[:, None] + 0 * places
        assert self.is_written[places].all(), "shared memory is read before it is written"
        assert ((self.writer[places] == _NOBODY) | (self.writer[places] == warps)).all(), "a read races with a write"
        is_shared = (self.reader[places] != _NOBODY) & (self.reader[places] != warps)
        self.reader[places] = warps
        self.reader[places[is_shared | (self.reader[places] != warps)]] = _SEVERAL
        return self.memory[places]

    def _write(self, places, values, mask):
        live = self._each(mask).astype(bool)
        places, warps = places[live], self.warp[live, None]
        assert (places >= 0).all()
        for users in (self.reader, self.writer):
            assert ((users[places] == _NOBODY) | (users[places] == warps)).all(), "a write races with another access"
        self.memory[places] = self._halves(values)[live, : places.shape[1]]
        self.writer[places], self.is_written[places] = warps, True
        assert (self.writer[places] == warps).all(), "two warps write one place"

    def _global(self, pointer, mask, size):
        """The address of each 16 bits, and whether they are accessed."""
        addresses, live, size = self._each(pointer), self._each(mask).astype(bool), _plain(size)
        assert not (addresses[live] % size).any()
        return addresses[:, None] + np.arange(0, size, 2, dtype=np.uint64), np.repeat(live[:, None], size // 2, 1)

    def start(self, warps):
        threads = np.arange(32 * _plain(warps), dtype=np.int32)
        self.warp, self.memory = threads // 32, np.zeros(_SHARED_BYTES // 2, np.uint16)
        self.is_written = np.zeros(len(self.memory), bool)
        self.barrier()
        return _register(threads), tl.full((), 0, tl.int32)

    def barrier(self):
        self.reader, self.writer = np.full((2, len(self.memory)), _NOBODY, np.int8)

    def opaque(self, value):
        return value

    def any_lane(self, condition):
        return int(self._each(condition).any())

    def prefetch(self, pointer, size):
        self._global(pointer, size, 16)
        assert not (self._each(size) % 16).any()
        assert (self._each(size) >= 0).all()

    def load_global(self, pointer, mask, size):
        addresses, live = self._global(pointer, mask, size)
        return _registers(_interpreter.load(addresses, live, np.zeros(live.shape, np.uint16), np.dtype(np.uint16)))

    def store_global(self, pointer, values, mask, size):
        addresses, live = self._global(pointer, mask, size)
        _interpreter.store(addresses, self._halves(values)[:, : live.shape[1]].copy(), live)

    def load_shared(self, address, size, dtype):
        return _registers(self._read(self._places(address, size)), dtype)

    def store_shared(self, address, values, mask, size):
        self._write(self._places(address, size), values, mask)

    def ldmatrix(self, address, count, transposed):
        return _registers(self._read(self._matrix_places(address, _plain(count), _plain(transposed))))

    def stmatrix(self, address, values, mask):
        lanes = self._each(mask).reshape(-1, 32)
        assert (lanes == lanes[:, :1]).all()
        self._write(self._matrix_places(address, len(values), True), values, mask)

    def mma(self, acc, a, b, dtype):
        left = _floats(self._halves(a), dtype).reshape(-1, 8, 4, 2, 2, 2)  # warp, g, t, half of K, half of M, pair
        right = _floats(self._halves(b), dtype).reshape(-1, 8, 4, 2, 2)
        product = left.transpose(0, 4, 1, 2, 3, 5).reshape(-1, 16, 16) @ right.reshape(-1, 8, 16).swapaxes(1, 2)
        product = product.reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
        return tuple(_register(self._each(total) + part) for total, part in zip(acc, product, strict=True))

    def narrowed(self, low, high, dtype):
        pairs = torch.from_numpy(np.stack([self._each(low), self._each(high)], 1))
        pairs = pairs.half() if _plain(dtype) == tl.float16 else pairs.bfloat16()
        return _registers(pairs.view(torch.uint16).numpy())[0]

    def widened(self, pair, dtype):
        return tuple(map(_register, _floats(self._halves([pair]), dtype).T.copy()))

    def zipped(self, first, second):
        return _registers(self._halves([first, second])[:, [0, 2, 1, 3]])


def install():
    model = Model()
    for name in (name for name in vars(Model) if not name.startswith("_")):
        assert getattr(warp, name).__triton_builtin__

        def instruction(*arguments, name=name):
            return getattr(model, name)(*arguments)

        instruction.__triton_builtin__ = True
        setattr(warp, name, instruction)
