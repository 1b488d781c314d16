"""The tensors of a micro-batch, and the inputs that a method can request."""

from typing import Any, NamedTuple

from torch import Tensor

from conmt_fast.data.tokens import PackedTokens


class BatchRequirements(NamedTuple):
    """The inputs that a method needs besides x and y."""

    paraphrase: bool = False
    reconstruction: bool = False  # the inputs of L_S
    cutoff: float | None = None  # the fraction of tokens zeroed in `other_x` and `cut_y`
    inner_steps: int = 0
    inner_fraction: float = 1.0  # of the micro-batch, for each inner step
    inner_teacher_reads_paraphrase: bool = False  # an inner step's `x` is xⱼ instead of the source
    frozen_teacher: bool = False  # `MetaOptimizer.teacher` is the stage 1 model instead of θ
    teacher_states: bool = False  # the original model's stored output for the clean source

    @property
    def needs_pool(self) -> bool:
        return self.paraphrase or self.reconstruction or self.inner_steps > 0


class ReconstructionBatch(NamedTuple):
    """The inputs of L_S for two variants, a and b, of the same sources."""

    a_then_b: PackedTokens
    b_then_a: PackedTokens  # the tokens that both variants contain are masked, and are the labels
    count_indices: Tensor  # for each row of `b_then_a`: its normalizer's index in `Batch.counts`


class Batch(NamedTuple):
    """A field that `BatchRequirements` does not request is None."""

    x: PackedTokens
    y: PackedTokens
    # The loss normalizers over the whole update: the labels of y, and the masked tokens of a and
    # of b. An inner step's batch counts only its own tokens.
    counts: Tensor
    other_x: Any = None  # PackedTokens: a paraphrase xᵢ or else x, after any cutoff
    cut_y: PackedTokens | None = None
    reconstruction: ReconstructionBatch | None = None  # of xᵢ and x; in an inner step, xᵢ and xⱼ
    inner: tuple["Batch", ...] = ()
    seed: Any = None  # Tensor: the dropout seed of all the micro-batch's forward passes
    teacher_states: Any = None  # Tensor: fp16 [rows of y, hidden_size], viewed as an int32 vector
