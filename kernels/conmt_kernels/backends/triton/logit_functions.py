"""The functions of csrc/common/logit_functions.h. A `scale` or `softcap` may be None."""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _compute_tanh(x: tl.tensor) -> tl.tensor:
    x = tl.where(x > 9.0, 9.0, tl.where(x < -9.0, -9.0, x))
    square = x * x
    numerator = square * 1.341982213e-8 + 2.066126267e-5
    numerator = (numerator * square + 3.498996080e-3) * square + 1.338398027e-1
    denominator = square * 7.804729445e-7 + 3.291038380e-4
    denominator = (denominator * square + 2.589020638e-2) * square + 4.671730176e-1
    return x * (numerator * square + 1) / (denominator * square + 1)


@triton.jit
def apply_transform(logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if scale is not None:
        logits *= scale
    if softcap is not None:
        logits = softcap * _compute_tanh(logits * (1 / softcap))
    return logits


@triton.jit
def backpropagate_transform(
    grad: tl.tensor, logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """Convert the gradient of the transformed `logits` into that of the raw ones."""
    if softcap is not None:
        tanh = logits * (1 / softcap)
        grad *= 1 - tanh * tanh
    if scale is not None:
        grad *= scale
    return grad


@triton.jit
def compute_mixture_log_ratios(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor) -> Any:
    """Return log(p / m) and log(q / m), where m = (p + q) / 2, from `log_ratio` = log(q / p)."""
    low = tl.where(p < q, p, q)  # unlike `minimum`, this keeps a NaN in q
    high = tl.where(p > q, p, q)
    x = (high - low) / (3 * high + low + 1e-30)
    square = x * x
    series = (square * 2.801199692e-1 + 2.800180342e-1) * square + 4.002152734e-1
    high_ratio = x * ((series * square + 6.666641628e-1) * square + 2)
    return high_ratio - tl.maximum(log_ratio, 0.0), high_ratio + tl.minimum(log_ratio, 0.0)
