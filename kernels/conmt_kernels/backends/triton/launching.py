"""Launch a Triton kernel with the fields of a primitive."""

from typing import Any

import triton
import triton.language as tl


def _select_arguments(kernel: Any, primitive: Any) -> dict[str, Any]:
    """Return the fields of `primitive` and of its dropout mask that are parameters of `kernel`."""
    fields = primitive._asdict()
    if "dropout" in fields:
        fields |= primitive.dropout._asdict()
    return {name: fields[name] for name in kernel.arg_names if name in fields}


def launch_kernel(kernel: Any, grid: tuple[int, ...], *primitives: Any, **keywords: Any) -> None:
    """`keywords` holds Triton's launch options and the arguments that are not in `primitives`."""
    for primitive in primitives:
        keywords |= _select_arguments(kernel, primitive)
    # From Triton 3.10 on, FMA fusion is off by default.
    kernel[grid](**keywords, enable_fp_fusion=True)


@triton.jit
def get_partition_range(
    partition: tl.tensor, row_count: tl.tensor, partition_count: tl.tensor
) -> Any:
    size = tl.cdiv(row_count, partition_count)
    return partition * size, tl.minimum(partition * size + size, row_count)
