"""Casts with rounding to nearest, and matmul. Both work around the interpreter's bf16 defects."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def round_to_dtype(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:  # noqa: SIM102 - Triton prunes one constant condition at a time
        if dtype == tl.bfloat16:  # the interpreter's cast truncates
            bits = values.to(tl.uint32, bitcast=True)
            bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
            values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return values.to(dtype)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to_dtype(values, pointers.dtype.element_ty), mask)


@triton.jit
def load_float32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as fp32, with zeros where `mask` is false."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def compute_matmul(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # the interpreter has no bf16 arithmetic
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee")
