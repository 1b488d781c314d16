"""Fused losses and consistency training for Transformers. docs/trainer.md describes them."""

from conmt_fast.hf.collator import RewordingCollator
from conmt_fast.hf.fused_loss import fuse_loss
from conmt_fast.hf.output_layer import OutputLayer, read_output_layer
from conmt_fast.hf.trainer import ConsistencyTrainer

__all__ = [
    "ConsistencyTrainer",
    "OutputLayer",
    "RewordingCollator",
    "fuse_loss",
    "read_output_layer",
]
