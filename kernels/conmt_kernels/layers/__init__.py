"""Fused Transformer ops over packed tokens, on which the trainer's models are built.

They run on the default backend. Its kernels support first derivatives only; the reference backend
supports any order. A parameter's gradient accumulates in its `main_grad`, if any (gradients.py).
"""

from conmt_kernels.backends.primitives import BeamConfig, BeamState, VarlenMetadata
from conmt_kernels.layers.activation import activation, dropout
from conmt_kernels.layers.add_norm import add_norm
from conmt_kernels.layers.attention import attention
from conmt_kernels.layers.decoding import (
    KVCacheIndex,
    advance_beams,
    cached_attention,
    compute_topk_log_probs,
)
from conmt_kernels.layers.dropout_masks import checkpoint_activations, use_dropout_seed
from conmt_kernels.layers.embedding import embedding
from conmt_kernels.layers.layout import PackedLayout
from conmt_kernels.layers.linear import feed_forward, linear
from conmt_kernels.layers.replay import can_replay, make_replayable

__all__ = [
    "BeamConfig",
    "BeamState",
    "KVCacheIndex",
    "PackedLayout",
    "VarlenMetadata",
    "activation",
    "add_norm",
    "advance_beams",
    "attention",
    "cached_attention",
    "can_replay",
    "checkpoint_activations",
    "compute_topk_log_probs",
    "dropout",
    "embedding",
    "feed_forward",
    "linear",
    "make_replayable",
    "use_dropout_seed",
]
