"""The element types that Solvent knows, and what each is called in problem lines, in Triton, in PTX and by TMA."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from solvent.runtime.language import tl


class DataType(NamedTuple):
    name: str
    """In problem lines and messages."""
    accumulator: torch.dtype
    """The type in which sums of such elements are kept."""
    triton: str
    """The attribute of `triton.language`."""
    pointer: str
    """In a kernel's signature, after the `*`."""
    tma: int
    """The `CUtensorMapDataType`. TMA copies every 1-byte type as bytes, and rounds fp32 to TF32."""
    mma: str | None = None
    """The operand's type in PTX's tensor core instructions, if they take it."""
    poison: int = 0xFF
    """The byte that, repeated, marks memory as unwritten. It makes a NaN in every type that has one."""


DATA_TYPES = {
    torch.float16: DataType("fp16", torch.float32, "float16", "fp16", 6, "f16"),
    torch.bfloat16: DataType("bf16", torch.float32, "bfloat16", "bf16", 9, "bf16"),
    torch.float32: DataType("fp32", torch.float32, "float32", "fp32", 11, "tf32"),
    torch.float64: DataType("fp64", torch.float64, "float64", "fp64", 8, "f64"),
    torch.float8_e4m3fn: DataType("e4m3", torch.float32, "float8e4nv", "fp8e4nv", 0, "e4m3"),
    torch.float8_e5m2: DataType("e5m2", torch.float32, "float8e5", "fp8e5", 0, "e5m2"),
    torch.float8_e4m3fnuz: DataType("e4m3fnuz", torch.float32, "float8e4b8", "fp8e4b8", 0, poison=0x80),
    torch.float8_e5m2fnuz: DataType("e5m2fnuz", torch.float32, "float8e5b16", "fp8e5b16", 0, poison=0x80),
    torch.int8: DataType("int8", torch.int32, "int8", "i8", 0, "s8"),
    torch.uint8: DataType("uint8", torch.int32, "uint8", "u8", 0, "u8"),
    torch.int32: DataType("int32", torch.int32, "int32", "i32", 3),
    torch.int64: DataType("int64", torch.int64, "int64", "i64", 5),
}
BY_NAME = {row.name: dtype for dtype, row in DATA_TYPES.items()}
FLOAT_TYPES = tuple(dtype for dtype in DATA_TYPES if dtype.is_floating_point and dtype.itemsize > 1)
"""The types that every primitive takes: floating point of 16 bits or more."""
FLOAT_NAMES = tuple(DATA_TYPES[dtype].name for dtype in FLOAT_TYPES)


def type_name(dtype: torch.dtype) -> str:
    return DATA_TYPES[dtype].name


def type_names(dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES) -> str:
    """A list of types for a message."""
    return ", ".join(map(type_name, dtypes))


def triton_type(dtype: torch.dtype) -> Any:
    """The type as a kernel's compile-time argument."""
    return getattr(tl, DATA_TYPES[dtype].triton)


def epsilon(dtype: torch.dtype) -> float:
    """The distance from 1 to the next number of a floating-point type. `torch.finfo` halves it for E5M2 FNUZ."""
    return torch.finfo(torch.float8_e5m2 if dtype == torch.float8_e5m2fnuz else dtype).eps


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """The accumulator's type. A type that the table lacks, such as a complex one, follows PyTorch's promotion."""
    row = DATA_TYPES.get(dtype)
    return row.accumulator if row else torch.promote_types(dtype, torch.float32)
