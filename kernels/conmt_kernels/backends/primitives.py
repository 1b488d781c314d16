"""The primitives that backends implement: one named tuple of arguments per kernel launch.

Each has the fields of the struct of the same name in csrc/common. Tensors are contiguous and of
type `dtype` unless noted. A primitive does not validate, allocate or use atomics. A reduction over
rows writes `partition_count` partial sums, which `AddPartialSums` reduces in a fixed order, so
results are deterministic.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Objective(NamedTuple):
    """The weights of the loss terms, and the transforms of the logits on which they are computed.

    A raw logit z becomes softcap * tanh(logit_scale * z / softcap). `temperature` then applies only
    to the divergences.
    """

    nll_weight: float = 0.0  # of the student's smoothed cross-entropy
    teacher_nll_weight: float = 0.0  # of the teacher's; requires temperature == 1
    kl_weight: float = 0.0  # of KL(teacher ‖ student)
    reverse_kl_weight: float = 0.0  # of KL(student ‖ teacher)
    smoothing: float = 0.0
    temperature: float = 1.0
    jsd_weight: float = 0.0  # of the Jensen-Shannon divergence; requires both KL weights to be 0
    z_loss_weight: float = 0.0  # of the square of the student's logsumexp
    logit_scale: float = 1.0  # positive
    softcap: float = math.inf  # inf is no cap
    teacher_logit_scale: float = 1.0
    teacher_softcap: float = math.inf


class RowTerms(NamedTuple):
    """The columns of `RowLoss.terms`. Terms of weight 0, and masked or ignored rows, are 0."""

    loss: Tensor  # the weighted sum of the four terms below, the JSD and the z-loss
    valid_count: Tensor  # 1
    nll: Tensor
    teacher_nll: Tensor
    kl: Tensor
    reverse_kl: Tensor


class RowLoss(NamedTuple):
    """Computes each row's loss terms, and the logit gradients of loss * scale / divisor."""

    student: Tensor  # [row_count, vocab_size]
    teacher: Tensor | None
    labels: Tensor | None  # int64 [row_count]
    mask: Tensor | None  # bool [row_count]. Masked and ignored rows are not read, and yield 0.
    class_weight: Tensor | None  # fp32 [vocab_size], for the student's cross-entropy
    mean_class_weight: Tensor | None  # fp32 scalar; required for smoothing with `class_weight`
    scale: Tensor | None  # fp32; row r uses scale[r * scale_stride]
    divisor: Tensor | None  # fp32 scalar, clamped to at least 1
    terms: Tensor | None  # fp32 [row_count, RowTerms]. If None, `softmax_stats` is an input.
    softmax_stats: Tensor | None  # fp32 [row_count, native.SOFTMAX_STAT_COUNT]: maxima and sums
    student_grad: Tensor | None  # may alias `student`
    teacher_grad: Tensor | None  # may alias `teacher`
    objective: Objective
    row_count: int
    vocab_size: int
    row_stride: int  # of the student's logits and their gradient; at least `vocab_size`
    teacher_row_stride: int
    scale_stride: int
    ignore_index: int
    dtype: torch.dtype


class Update(NamedTuple):
    """One step of SGD or AdamW over a table of buffers. Scalar tensors are fp32."""

    segments: Tensor  # from segments.py
    lr: Tensor
    grad_scale: Tensor | None
    found_inf: Tensor | None  # nonzero skips the step
    norm: Tensor | None  # receives the gradient norm; None disables the norm and clipping
    workspace: Tensor  # fp32 [native.NORM_BLOCKS + segment_count]
    segment_count: int
    chunk_count: int
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_norm: float
    adam: bool
    zero_grads: bool
    has_second_moment: bool
    has_low_precision: bool
    has_compensation: bool


class DropoutMask(NamedTuple):
    """Element i is kept if hash(i) >> 1 >= threshold, with the hash of csrc/common/dropout.h."""

    seed: Tensor | None  # int32 [2]
    salt: int  # below 2^31
    threshold: int  # rate * 2^31
    dropout_scale: float  # 1 / (1 - rate)


NO_DROPOUT = DropoutMask(seed=None, salt=0, threshold=0, dropout_scale=1.0)


class Operand(NamedTuple):
    """A matmul operand. Its outer dimension is the left one's rows or the right one's columns."""

    data: Tensor
    outer_stride: int
    inner_stride: int  # one of the two strides is 1


class Matmul(NamedTuple):
    """out (+)= dropout(relu(left @ right + bias)), accumulated in fp32. All steps are optional."""

    left: Operand
    right: Operand
    out: Tensor  # [row_count, column_count], of type `out_dtype`: `dtype` or fp32
    bias: Tensor | None
    gate: Tensor | None  # the output of a ReLU with dropout, whose backward pass is applied
    bias_grad: Tensor | None  # fp32 [row_count]; accumulates the row sums of `left`
    dropout: DropoutMask
    row_count: int
    column_count: int
    inner_size: int
    thread_count: int
    accumulate: bool
    relu: bool
    dtype: torch.dtype
    out_dtype: torch.dtype


class AddNorm(NamedTuple):
    """residual_sum = residual + dropout(update + update_bias); normed = LayerNorm(residual_sum)."""

    update: Tensor  # [row_count, hidden_size]
    update_bias: Tensor | None
    residual: Tensor | None
    weight: Tensor
    bias: Tensor | None  # None selects RMSNorm, which does not subtract the mean
    residual_sum: Tensor
    normed: Tensor
    moments: Tensor  # fp32 [row_count, 2]: the mean and 1 / std
    dropout: DropoutMask
    row_count: int
    hidden_size: int
    partition_count: int
    eps: float
    dtype: torch.dtype


class AddNormBackward(NamedTuple):
    residual_sum: Tensor
    weight: Tensor
    moments: Tensor
    residual_sum_grad: Tensor | None
    normed_grad: Tensor
    update_grad: Tensor
    residual_grad: Tensor | None
    partial_sums: Tensor  # fp32 [partition_count, 3, hidden_size]: weight, bias, update_bias
    dropout: DropoutMask
    row_count: int
    hidden_size: int
    partition_count: int
    subtract_mean: bool  # false for an RMSNorm
    dtype: torch.dtype


ACTIVATIONS = {"identity": 0, "relu": 1, "gelu": 2, "tanh_gelu": 3, "silu": 4}


class Activation(NamedTuple):
    """out = dropout(activation(inputs + bias) * gate)."""

    inputs: Tensor  # [row_count, hidden_size]
    bias: Tensor | None
    gate: Tensor | None
    out: Tensor  # may alias `inputs`
    dropout: DropoutMask
    row_count: int
    hidden_size: int
    partition_count: int
    activation_type: int  # a value of ACTIVATIONS
    dtype: torch.dtype


class ActivationBackward(NamedTuple):
    inputs: Tensor | None  # not needed for the identity without a gate
    bias: Tensor | None
    gate: Tensor | None
    out_grad: Tensor
    input_grad: Tensor | None  # may alias `out_grad`
    gate_grad: Tensor | None
    partial_sums: Tensor | None  # fp32 [partition_count, 1, hidden_size]: the bias's gradient
    dropout: DropoutMask
    row_count: int
    hidden_size: int
    partition_count: int
    activation_type: int
    dtype: torch.dtype


class AddPartialSums(NamedTuple):
    """Reduces the partial sums of up to three fp32 gradients, and accumulates each in place."""

    partial_sums: Tensor  # [partition_count, grad_count, hidden_size]
    first_grad: Tensor | None  # [hidden_size]
    second_grad: Tensor | None
    third_grad: Tensor | None
    partition_count: int
    grad_count: int
    hidden_size: int


class VarlenMetadata(NamedTuple):
    """The sequence boundaries of a packed batch: concatenated sequences, then padding rows.

    The shapes of its int32 tensors depend only on the row count.
    """

    sequence_ids: Tensor  # [row_count]; padding rows have the id of one extra, empty sequence
    cu_seqlens: Tensor  # [row_count + 2]: cumulative lengths, padded with the token count
    positions: Tensor  # [row_count]: within the sequence


class Attention(NamedTuple):
    """Each query attends to the keys of the same sequence. Padding rows yield zeros."""

    queries: Tensor  # [query_count, query_stride]; the queries are the first columns
    key_value: Tensor  # [key_count, key_value_stride]; the last columns are keys, then values
    query_varlen: VarlenMetadata
    key_varlen: VarlenMetadata
    # fp32 [head_count, 2 * max_distance + 1], indexed by clamped key position - query position.
    relative_position_bias: Tensor | None
    out: Tensor  # [query_count, head_count * head_dim]
    logsumexp: Tensor  # fp32 [query_count, head_count], for the same backend's backward pass
    query_count: int
    key_count: int
    query_stride: int
    key_value_stride: int
    head_count: int
    head_dim: int
    max_distance: int
    scale: float  # multiplies query · key + bias
    causal: bool
    dtype: torch.dtype


class AttentionBackward(NamedTuple):
    forward: Attention
    out_grad: Tensor
    query_grad: Tensor  # has the layout of `queries`
    key_value_grad: Tensor  # has the layout of `key_value`; `query_grad` in self-attention
    position_bias_grads: Tensor | None  # zero-initialized: one bias gradient per query tile


class Embedding(NamedTuple):
    """out = table[ids] * scale + position_table[positions]. A negative id reads zeros."""

    table: Tensor  # [vocab_size, hidden_size]
    ids: Tensor  # int32 [row_count]
    position_table: Tensor | None  # fp32
    positions: Tensor | None  # int32 [row_count]
    out: Tensor
    row_count: int
    hidden_size: int
    vocab_size: int
    scale: float
    dtype: torch.dtype


class EmbeddingBackward(NamedTuple):
    """table_grad[sorted_ids[i]] += out_grad[order[i]] * scale, for each nonnegative id."""

    out_grad: Tensor
    sorted_ids: Tensor  # int32
    order: Tensor  # int64
    table_grad: Tensor  # fp32
    row_count: int
    hidden_size: int
    scale: float
    dtype: torch.dtype


class CachedAttention(NamedTuple):
    """Writes each hypothesis's new key and value to the cache, and attends over its prefix."""

    query_key_value: Tensor  # [hypothesis_count, 3 * hidden_size]
    cache: Tensor  # [slot_count, 2 * hidden_size]
    slots: Tensor  # int32 [hypothesis_count, cache_length]: the cache row of each position
    positions: Tensor  # int32 [hypothesis_count]: the position being decoded
    relative_position_bias: Tensor | None  # as in `Attention`
    out: Tensor
    hypothesis_count: int
    cache_length: int
    head_count: int
    head_dim: int
    max_distance: int
    scale: float
    dtype: torch.dtype


class TopKLogProbs(NamedTuple):
    """Each row's log-softmax and its `top_k` most probable allowed tokens, in descending order."""

    logits: Tensor  # [row_count, vocab_size]
    allowed_token_mask: Tensor  # bool [vocab_size]
    log_probs: Tensor  # fp32 [row_count, top_k + 1]; the last column is for `eos_id`
    topk_ids: Tensor  # int64 [row_count, top_k]
    row_count: int
    vocab_size: int
    row_stride: int  # of the logits; at least `vocab_size`
    top_k: int
    eos_id: int
    dtype: torch.dtype


class BeamState(NamedTuple):
    """The state of a beam search. Scores are fp32, and other numeric tensors int32."""

    ids: Tensor  # [sentence_count, beam_size]: the next decoder input of each hypothesis
    positions: Tensor  # [sentence_count, beam_size]
    slots: Tensor  # [sentence_count, beam_size, cache_length], as in `CachedAttention`
    is_active: Tensor  # bool [sentence_count]
    max_lengths: Tensor  # [sentence_count]: the maximum output length, including EOS
    scores: Tensor  # [sentence_count, beam_size]: log-probabilities
    history: Tensor  # [sentence_count, beam_size, cache_length]: generated ids, padded with EOS
    finished_scores: Tensor  # [sentence_count, n_best], descending; -inf if unused
    finished_ids: Tensor  # [sentence_count, n_best, cache_length]


class BeamConfig(NamedTuple):
    length_penalties: Tensor  # fp32 [cache_length + 1]: the score's divisor for each length
    first_position: int  # the position at which the first token is predicted
    min_length: int  # the minimum token count before EOS
    lookahead: int  # the stopping bound assumes this many more tokens of probability 1
    eos_id: int


class BeamStep(NamedTuple):
    """Finalizes the hypotheses that end, and selects the next beam from `TopKLogProbs`' output."""

    beams: BeamState
    config: BeamConfig
    topk_ids: Tensor
    log_probs: Tensor
    sentence_count: int
    beam_size: int
    top_k: int
    n_best: int
    cache_length: int


PRIMITIVES: tuple[type, ...] = (
    RowLoss,
    Update,
    Matmul,
    AddNorm,
    AddNormBackward,
    Activation,
    ActivationBackward,
    AddPartialSums,
    Attention,
    AttentionBackward,
    Embedding,
    EmbeddingBackward,
    CachedAttention,
    TopKLogProbs,
    BeamStep,
)
