"""The dropout of csrc/common/dropout.h."""

import triton
import triton.language as tl

# Arguments on which Triton must not specialize, to avoid recompilation.
UNSPECIALIZED_ARGS = ["row_count", "partition_count", "salt", "threshold"]


@triton.jit
def apply_dropout(
    values: tl.tensor,
    index: tl.tensor,
    seed: tl.tensor,
    salt: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
) -> tl.tensor:
    if seed is not None:
        low_key = (tl.load(seed) ^ salt).to(tl.uint32)
        high_key = (tl.load(seed + 1) + salt).to(tl.uint32)
        hashes = index.to(tl.uint32) * 0x9E3779B1 + low_key
        hashes = ((hashes ^ (hashes >> 16)) ^ high_key) * 0x85EBCA6B
        hashes = (hashes ^ (hashes >> 13)) * 0xC2B2AE35
        values = tl.where((hashes >> 1).to(tl.int32) >= threshold, values * dropout_scale, 0.0)
    return values
