"""Stands in for the instructions of `kernels.sm90_attention`, on the shared memory and warps of `sm90_emulator`.

A product reads its operands as late as the chip may, and its result is NaN or stale until then.
"""

import threading

import numpy as np
import triton.language as tl

from solvent.kernels import sm90_attention
from support.sm90_emulator import _int, _tensor


def _products():
    return vars(threading.current_thread()).setdefault("products", [])


def _matrix(address, box_rows, rows, columns):
    row, column = np.indices((rows, columns))
    return _int(address) // 2 + (column // 64 * box_rows + row) * 64 + column % 64


def _start(acc, product, adds):
    def finish():
        for piece, part in zip(acc, np.split(product(), len(acc), 1), strict=True):
            piece.handle.data[:] = part + piece.handle.data if adds else part

    _products().append(finish)
    return acc


def install(model):
    def start_scores(acc, a_address, a_rows, b_address, depth, dtype, adds=False):
        a = _matrix(a_address, _int(a_rows), 64, _int(depth))
        b = _matrix(b_address, 16 * len(acc), 16 * len(acc), _int(depth))
        if not adds:
            acc = tuple(_tensor(np.full((64, 16), np.nan, np.float32), tl.float32) for _ in acc)
        return _start(acc, lambda: model.memory[a] @ model.memory[b].T, adds)

    def start_weighted_sum(acc, a, b_address):
        left = np.hstack([piece.to(tl.float32).handle.data for piece in a])
        b = _matrix(b_address, 16 * len(a), 16 * len(a), 16 * len(acc))
        return _start(acc, lambda: left @ model.memory[b], True)

    def finished(pieces, pending):
        while len(_products()) > _int(pending):
            _products().pop(0)()
        return pieces

    def hidden(pieces, gaps, are_before):
        return tuple(tl.where((gaps > 16 * i) == are_before, -np.inf, piece) for i, piece in enumerate(pieces))

    def rounded(pieces, dtype):
        return tuple(piece.to(getattr(dtype, "value", dtype)) for piece in pieces)

    def store_rows(pointers, pieces, widths):
        assert not (widths.handle.data % 8).any()
        for i, piece in enumerate(pieces):
            tl.store(pointers + 16 * i, piece, 16 * i + tl.arange(0, 16)[None, :] < widths)

    for function in (start_scores, start_weighted_sum, finished, hidden, rounded, store_rows):
        assert getattr(sm90_attention, function.__name__).__triton_builtin__
        function.__triton_builtin__ = True
        setattr(sm90_attention, function.__name__, function)
