"""One program per row, with the statistics and the gradients of csrc/common/row_loss.h.

A row that fits in one block is read once, and each exponential is computed once. A longer row needs
one pass for the statistics and another for the gradients. The JSD has a third between them.
"""

import math
from typing import Any

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import RowLoss, RowTerms
from conmt_kernels.backends.triton.launching import launch_kernel
from conmt_kernels.backends.triton.logit_functions import (
    apply_transform,
    backpropagate_transform,
    compute_mixture_log_ratios,
)
from conmt_kernels.backends.triton.rounding import load_float32, store_rounded
from conmt_kernels.extension import native

_MIN_FLOAT = tl.constexpr(-3.4028234663852886e38)
_TERM_COUNT = tl.constexpr(len(RowTerms._fields))
_STAT_COUNT = tl.constexpr(native.SOFTMAX_STAT_COUNT)
_MAX_SINGLE_BLOCK = 8192  # the largest vocab_size that fits in a program's registers
_BLOCK = 4096


@triton.jit
def _load_logits(
    row: tl.tensor, columns: tl.tensor, vocab_size: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    in_bounds = columns < vocab_size
    logits = apply_transform(tl.load(row + columns, in_bounds).to(tl.float32), scale, softcap)
    return tl.where(in_bounds, logits, float("-inf"))


@triton.jit
def _load_block(
    student_row: tl.tensor,
    teacher_row: tl.tensor,
    columns: tl.tensor,
    vocab_size: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    teacher_logit_scale: tl.tensor,
    teacher_softcap: tl.tensor,
    SOFT: tl.constexpr,
) -> Any:
    s = _load_logits(student_row, columns, vocab_size, logit_scale, softcap)
    t = s
    if SOFT:
        t = _load_logits(teacher_row, columns, vocab_size, teacher_logit_scale, teacher_softcap)
    return s, t


@triton.jit
def _weight_classes(
    values: tl.tensor, weights: tl.tensor, columns: tl.tensor, vocab_size: tl.tensor
) -> tl.tensor:
    if weights is not None:
        values = values * load_float32(weights + columns, columns < vocab_size)
    return values


@triton.jit
def _zero_row(row: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr) -> None:
    for start in range(0, vocab_size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        store_rounded(row + columns, tl.zeros((BLOCK,), tl.float32), columns < vocab_size)


@triton.jit
def _update_logit_stats(
    stats: tl.tuple,
    other_shift: tl.tensor,
    new_max: tl.tensor,
    logits: tl.tensor,
    logit_diff: tl.tensor,
    block_sum: tl.tensor,
    inverse_temperature: tl.tensor,
) -> Any:
    """Add a block to `LogitStats`. `logit_diff` is `logits` minus the other model's logits."""
    old_max, exp_sum, diff_sum, logit_sum = stats
    shift = old_max - new_max
    factor = tl.exp(shift * inverse_temperature)
    exp_sum *= factor
    diff_sum = tl.where(exp_sum == 0, 0.0, diff_sum * factor + exp_sum * (shift - other_shift))
    terms = tl.exp((logits - new_max) * inverse_temperature)
    exp_sum += tl.sum(terms)
    diff_sum += tl.sum(tl.where(terms == 0, 0.0, terms * logit_diff))
    return new_max, exp_sum, diff_sum, logit_sum + block_sum


@triton.jit
def _update_softmax_stats(
    row_stats: tl.tuple,
    s: tl.tensor,
    t: tl.tensor,
    columns: tl.tensor,
    vocab_size: tl.tensor,
    smoothing_weights: tl.tensor,
    inverse_temperature: tl.tensor,
    HARD: tl.constexpr,
    SOFT: tl.constexpr,
) -> Any:
    """Add a block of student logits `s` and teacher logits `t` to `SoftmaxStats`."""
    student, teacher, hard_sum = row_stats
    in_bounds = columns < vocab_size
    weighted = _weight_classes(s, smoothing_weights, columns, vocab_size)
    student_sum = tl.sum(tl.where(in_bounds, weighted, 0.0))
    student_max = tl.maximum(student[0], tl.max(s))
    student_shift = student[0] - student_max
    if HARD:
        hard_sum = hard_sum * tl.exp(student_shift) + tl.sum(tl.exp(s - student_max))
    if SOFT:
        teacher_max = tl.maximum(teacher[0], tl.max(t))
        teacher_shift = teacher[0] - teacher_max
        logit_diff = (t - teacher_max) - (s - student_max)
        student = _update_logit_stats(
            student, teacher_shift, student_max, s, -logit_diff, student_sum, inverse_temperature
        )
        teacher_sum = tl.sum(tl.where(in_bounds, t, 0.0))
        teacher = _update_logit_stats(
            teacher, student_shift, teacher_max, t, logit_diff, teacher_sum, inverse_temperature
        )
    else:
        student = student_max, hard_sum, student[2], student[3] + student_sum
    if not HARD:
        hard_sum = student[1]
    return student, teacher, hard_sum


@triton.jit
def _replace_mean_diff(stats: tl.tuple, mean_diff: tl.tensor) -> Any:
    max_logit, exp_sum, _, logit_sum = stats
    return max_logit, exp_sum, mean_diff * exp_sum, logit_sum


@triton.jit
def _compute_logsumexp(row_stats: tl.tuple) -> tl.tensor:
    student, _, hard_sum = row_stats
    return student[0] + tl.log(hard_sum)


@triton.jit
def _compute_smoothed_nll(
    stats: tl.tuple,
    exp_sum: tl.tensor,
    label_logit: tl.tensor,
    smoothing: tl.tensor,
    vocab_size: tl.tensor,
) -> tl.tensor:
    max_logit, _, _, logit_sum = stats
    smoothing_term = tl.where(smoothing > 0, smoothing * (max_logit - logit_sum / vocab_size), 0.0)
    return tl.log(exp_sum) + (1 - smoothing) * (max_logit - label_logit) + smoothing_term


@triton.jit
def _compute_weighted_nll(
    stats: tl.tuple,
    exp_sum: tl.tensor,
    label_logit: tl.tensor,
    target: tl.tuple,
    vocab_size: tl.tensor,
) -> tl.tensor:
    max_logit, _, _, logit_sum = stats
    label_weight, smoothing, total = target
    smoothing_term = (total - label_weight) * max_logit - smoothing * logit_sum / vocab_size
    nll = total * tl.log(exp_sum) + label_weight * (max_logit - label_logit)
    return nll + tl.where(smoothing > 0, smoothing_term, 0.0)


@triton.jit
def _compute_probabilities(
    s: tl.tensor,
    t: tl.tensor,
    row_stats: tl.tuple,
    inverse_temperature: tl.tensor,
    JSD: tl.constexpr,
) -> Any:
    """Return the student's and the teacher's probabilities, and the diffs of `Exponentials`."""
    student, teacher, _ = row_stats
    p = tl.exp((s - student[0]) * inverse_temperature) * (1 / student[1])
    q = tl.exp((t - teacher[0]) * inverse_temperature) * (1 / teacher[1])
    teacher_diff = (t - teacher[0]) - (s - student[0])
    student_diff = -teacher_diff
    if JSD:
        log_ratio = teacher_diff * inverse_temperature + tl.log(student[1] / teacher[1])
        student_diff, teacher_diff = compute_mixture_log_ratios(p, q, log_ratio)
    return p, q, student_diff, teacher_diff


@triton.jit
def _compute_kl_divergence(
    q_stats: tl.tuple, p_stats: tl.tuple, inverse_temperature: tl.tensor
) -> tl.tensor:
    """Return KL(q ‖ p)."""
    _, exp_sum, diff_sum, _ = q_stats
    return diff_sum / exp_sum * inverse_temperature + tl.log(p_stats[1] / exp_sum)


@triton.jit
def _compute_kl_gradient(
    stats: tl.tuple, probabilities: tl.tensor, logit_diff: tl.tensor
) -> tl.tensor:
    """Return the gradient of KL(q ‖ p) or the JSD for q's logits.

    `stats` and `probabilities` are q's.
    """
    _, exp_sum, diff_sum, _ = stats
    return tl.where(probabilities == 0, 0.0, probabilities * (logit_diff - diff_sum / exp_sum))


@triton.jit
def _compute_gradients(
    s: tl.tensor,
    t: tl.tensor,
    row_stats: tl.tuple,
    label_probs: tl.tensor,
    weights: tl.tuple,
    inverse_temperature: tl.tensor,
    HARD: tl.constexpr,
    SOFT: tl.constexpr,
    MUTUAL: tl.constexpr,
    FORWARD_KL: tl.constexpr,
    JSD: tl.constexpr,
    EXTRA_HARD: tl.constexpr,
) -> Any:
    """Return the gradients of `s` and `t`. `label_probs` is the smoothed label distribution.

    `weights` include the gradient scale. Their last is the extra factor of the probabilities at
    T = 1, from the class weights and the z-loss.
    """
    student, teacher, hard_sum = row_stats
    nll_weight, teacher_nll_weight, kl_weight, reverse_kl_weight, jsd_weight, hard_weight = weights
    if SOFT:
        p, q, student_diff, teacher_diff = _compute_probabilities(
            s, t, row_stats, inverse_temperature, JSD
        )
    hard = tl.exp(s - student[0]) * (1 / hard_sum) if HARD else p

    squared = inverse_temperature * inverse_temperature
    student_grad = nll_weight * (hard - label_probs)
    teacher_grad = tl.zeros_like(s)
    if EXTRA_HARD:
        student_grad += hard_weight * hard
    if FORWARD_KL:
        student_grad += kl_weight * inverse_temperature * (p - q)
        teacher_grad = kl_weight * squared * _compute_kl_gradient(teacher, q, teacher_diff)
    if MUTUAL:
        student_grad += reverse_kl_weight * squared * _compute_kl_gradient(student, p, student_diff)
        reverse_grad = reverse_kl_weight * inverse_temperature * (q - p)
        teacher_grad += teacher_nll_weight * (q - label_probs) + reverse_grad
    if JSD:
        weight = jsd_weight * inverse_temperature / 2
        student_grad += weight * _compute_kl_gradient(student, p, student_diff)
        teacher_grad += weight * _compute_kl_gradient(teacher, q, teacher_diff)
    return student_grad, teacher_grad


@triton.jit
def _store_stats(softmax_stats: tl.tensor, row_stats: tl.tuple) -> None:
    student, teacher, hard_sum = row_stats
    for field in tl.static_range(4):
        tl.store(softmax_stats + field, student[field])
        tl.store(softmax_stats + 4 + field, teacher[field])
    tl.store(softmax_stats + 8, hard_sum)


@triton.jit
def _load_logit_stats(stats: tl.tensor) -> Any:
    return tl.load(stats), tl.load(stats + 1), tl.load(stats + 2), tl.load(stats + 3)


# `debug` keeps the device assertion. With it, Triton would also check each integer sum.
@triton.jit(debug=True, do_not_specialize=["scale_stride", "ignore_index"])
def row_loss_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    labels: tl.tensor,
    mask: tl.tensor,
    class_weight: tl.tensor,
    smoothing_weights: tl.tensor,
    mean_class_weight: tl.tensor,
    scale: tl.tensor,
    divisor: tl.tensor,
    terms: tl.tensor,
    softmax_stats: tl.tensor,
    student_grad: tl.tensor,
    teacher_grad: tl.tensor,
    vocab_size: tl.tensor,
    row_stride: tl.tensor,
    teacher_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    ignore_index: tl.tensor,
    nll_weight: tl.tensor,
    teacher_nll_weight: tl.tensor,
    kl_weight: tl.tensor,
    reverse_kl_weight: tl.tensor,
    smoothing: tl.tensor,
    inverse_temperature: tl.tensor,
    jsd_weight: tl.tensor,
    z_loss_weight: tl.tensor,
    logit_scale: tl.tensor,  # each of these four is None if it has no effect
    softcap: tl.tensor,
    teacher_logit_scale: tl.tensor,
    teacher_softcap: tl.tensor,
    HAS_LABELS: tl.constexpr,
    HARD: tl.constexpr,  # this flag and the next are those of `RowVariant`
    MUTUAL: tl.constexpr,
    FORWARD_KL: tl.constexpr,
    JSD: tl.constexpr,
    Z_LOSS: tl.constexpr,
    SINGLE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SOFT: tl.constexpr = teacher is not None
    row = tl.program_id(0).to(tl.int64)
    row_offset = row * row_stride
    student_row = student + row_offset
    teacher_offset = row * teacher_row_stride
    teacher_row = teacher + teacher_offset if SOFT else student_row

    is_valid = tl.full((), 1, tl.int1)
    label = tl.full((), -1, tl.int64)
    if mask is not None:
        is_valid &= tl.load(mask + row) != 0
    if labels is not None:
        label = tl.load(labels + row)
        is_valid &= label != ignore_index
    if is_valid == 0:
        if terms is not None:
            for field in tl.static_range(_TERM_COUNT):
                tl.store(terms + row * _TERM_COUNT + field, 0.0)
            if softmax_stats is not None:
                for field in tl.static_range(_STAT_COUNT):
                    tl.store(softmax_stats + row * _STAT_COUNT + field, 0.0)
        if student_grad is not None:
            _zero_row(student_grad + row_offset, vocab_size, BLOCK)
        if teacher_grad is not None:
            _zero_row(teacher_grad + teacher_offset, vocab_size, BLOCK)
        return

    if HAS_LABELS:
        label_in_range = (label >= 0) & (label < vocab_size)
        tl.device_assert(label_in_range, "a label is outside the vocabulary")
        # Read before the reductions' barriers, after which the gradients may overwrite them.
        student_label_logit = tl.load(student_row + label, label_in_range).to(tl.float32)
        teacher_label_logit = tl.load(teacher_row + label, label_in_range).to(tl.float32)
        student_label_logit = apply_transform(student_label_logit, logit_scale, softcap)
        teacher_label_logit = apply_transform(
            teacher_label_logit, teacher_logit_scale, teacher_softcap
        )
    label_weight = 1 - smoothing  # with `total_weight`, it is `TargetWeights`
    total_weight = 1.0
    if class_weight is not None:
        label_weight *= tl.load(class_weight + label, label_in_range)
        total_weight = label_weight
        if mean_class_weight is not None:
            total_weight += smoothing * tl.load(mean_class_weight)
    if SINGLE_BLOCK:
        all_columns = tl.arange(0, BLOCK)
        all_s, all_t = _load_block(
            student_row,
            teacher_row,
            all_columns,
            vocab_size,
            logit_scale,
            softcap,
            teacher_logit_scale,
            teacher_softcap,
            SOFT,
        )

    if terms is None:
        stats_pointer = softmax_stats + row * _STAT_COUNT
        row_stats = (
            _load_logit_stats(stats_pointer),
            _load_logit_stats(stats_pointer + 4),
            tl.load(stats_pointer + 8),
        )
    else:
        # The maxima start finite, so that a block of -inf logits yields zeros and no NaN.
        zero = tl.zeros((), tl.float32)
        empty = zero + _MIN_FLOAT, zero, zero, zero
        row_stats = empty, empty, zero
        if SINGLE_BLOCK:
            row_stats = _update_softmax_stats(
                row_stats,
                all_s,
                all_t,
                all_columns,
                vocab_size,
                smoothing_weights,
                inverse_temperature,
                HARD,
                SOFT,
            )
        else:
            for start in range(0, vocab_size, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                s, t = _load_block(
                    student_row,
                    teacher_row,
                    columns,
                    vocab_size,
                    logit_scale,
                    softcap,
                    teacher_logit_scale,
                    teacher_softcap,
                    SOFT,
                )
                row_stats = _update_softmax_stats(
                    row_stats,
                    s,
                    t,
                    columns,
                    vocab_size,
                    smoothing_weights,
                    inverse_temperature,
                    HARD,
                    SOFT,
                )
        if JSD:
            student_kl = zero  # from each model to the mixture
            teacher_kl = zero
            for start in range(0, vocab_size, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                s, t = _load_block(
                    student_row,
                    teacher_row,
                    columns,
                    vocab_size,
                    logit_scale,
                    softcap,
                    teacher_logit_scale,
                    teacher_softcap,
                    SOFT,
                )
                p, q, student_diff, teacher_diff = _compute_probabilities(
                    s, t, row_stats, inverse_temperature, JSD
                )
                student_kl += tl.sum(tl.where(p == 0, 0.0, p * student_diff))
                teacher_kl += tl.sum(tl.where(q == 0, 0.0, q * teacher_diff))
            row_stats = (
                _replace_mean_diff(row_stats[0], student_kl),
                _replace_mean_diff(row_stats[1], teacher_kl),
                row_stats[2],
            )
        if softmax_stats is not None:
            _store_stats(softmax_stats + row * _STAT_COUNT, row_stats)

        # A term of weight 0 is skipped, so that its infinities cannot become NaN.
        student_stats, teacher_stats, hard_sum = row_stats
        nll = zero
        teacher_nll = zero
        kl = zero
        reverse_kl = zero
        if HAS_LABELS:
            if class_weight is None:
                nll = _compute_smoothed_nll(
                    student_stats, hard_sum, student_label_logit, smoothing, vocab_size
                )
            else:
                target = label_weight, smoothing, total_weight
                nll = _compute_weighted_nll(
                    student_stats, hard_sum, student_label_logit, target, vocab_size
                )
            nll = tl.where(nll_weight == 0, 0.0, nll)
        if FORWARD_KL:
            kl = _compute_kl_divergence(teacher_stats, student_stats, inverse_temperature)
        if MUTUAL:
            reverse_kl = _compute_kl_divergence(student_stats, teacher_stats, inverse_temperature)
            reverse_kl = tl.where(reverse_kl_weight == 0, 0.0, reverse_kl)
            if HAS_LABELS:
                exp_sum = teacher_stats[1]
                teacher_nll = _compute_smoothed_nll(
                    teacher_stats, exp_sum, teacher_label_logit, smoothing, vocab_size
                )
                teacher_nll = tl.where(teacher_nll_weight == 0, 0.0, teacher_nll)
        loss = nll_weight * nll + teacher_nll_weight * teacher_nll
        loss += kl_weight * kl + reverse_kl_weight * reverse_kl
        if JSD:
            loss += jsd_weight * (student_kl + teacher_kl) / 2
        if Z_LOSS:
            logsumexp = _compute_logsumexp(row_stats)
            loss += z_loss_weight * logsumexp * logsumexp
        row_terms = loss, zero + 1, nll, teacher_nll, kl, reverse_kl
        for field in tl.static_range(_TERM_COUNT):
            tl.store(terms + row * _TERM_COUNT + field, row_terms[field])

    if student_grad is not None or teacher_grad is not None:
        factor = tl.full((), 1.0, tl.float32)
        if scale is not None:
            factor = tl.load(scale + row * scale_stride)
        if divisor is not None:
            factor /= tl.maximum(tl.load(divisor), 1.0)
        hard_weight = nll_weight * (total_weight - 1)
        if Z_LOSS:
            hard_weight += 2 * z_loss_weight * _compute_logsumexp(row_stats)
        weights = (
            factor * nll_weight,
            factor * teacher_nll_weight,
            factor * kl_weight,
            factor * reverse_kl_weight,
            factor * jsd_weight,
            factor * hard_weight,
        )
        EXTRA_HARD: tl.constexpr = Z_LOSS or class_weight is not None
        for start in range(0, BLOCK if SINGLE_BLOCK else vocab_size, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            if SINGLE_BLOCK:
                s = all_s
                t = all_t
            else:
                s, t = _load_block(
                    student_row,
                    teacher_row,
                    columns,
                    vocab_size,
                    logit_scale,
                    softcap,
                    teacher_logit_scale,
                    teacher_softcap,
                    SOFT,
                )
            uniform = _weight_classes(
                smoothing / vocab_size, smoothing_weights, columns, vocab_size
            )
            label_probs = uniform + tl.where(columns == label, label_weight, 0.0)
            s_grad, t_grad = _compute_gradients(
                s,
                t,
                row_stats,
                label_probs,
                weights,
                inverse_temperature,
                HARD,
                SOFT,
                MUTUAL,
                FORWARD_KL,
                JSD,
                EXTRA_HARD,
            )
            if student_grad is not None:
                s_grad = backpropagate_transform(s_grad, s, logit_scale, softcap)
                store_rounded(student_grad + row_offset + columns, s_grad, columns < vocab_size)
            if teacher_grad is not None:
                t_grad = backpropagate_transform(t_grad, t, teacher_logit_scale, teacher_softcap)
                store_rounded(teacher_grad + teacher_offset + columns, t_grad, columns < vocab_size)


def _validate_labels(args: RowLoss) -> None:
    """Check the labels on the host, because the interpreter skips device assertions."""
    if args.labels is None:
        return
    is_out_of_range = (args.labels < 0) | (args.labels >= args.vocab_size)
    is_invalid = (args.labels != args.ignore_index) & is_out_of_range
    if (is_invalid if args.mask is None else is_invalid & args.mask).any():
        raise IndexError(f"a label is outside the vocabulary (vocab_size={args.vocab_size})")


def _omit_neutral(value: float, neutral: float) -> float | None:
    return None if value == neutral else float(value)


def _is_general(args: RowLoss) -> bool:
    """Return whether `args` has options with which _MAX_SINGLE_BLOCK would spill registers."""
    objective = args.objective
    return (
        args.class_weight is not None
        or (objective.jsd_weight, objective.z_loss_weight) != (0, 0)
        or (objective.logit_scale, objective.teacher_logit_scale) != (1, 1)
        or min(objective.softcap, objective.teacher_softcap) < math.inf
        or (objective.reverse_kl_weight != 0 and objective.temperature != 1)
    )


def launch(args: RowLoss) -> None:
    if args.row_count == 0:
        return
    objective = args.objective
    soft = args.teacher is not None
    has_nll = objective.nll_weight != 0 or objective.teacher_nll_weight != 0
    has_labels = args.labels is not None and has_nll
    if has_labels and args.student.is_cpu:
        _validate_labels(args)

    block = max(triton.next_power_of_2(args.vocab_size), 256)
    both_passes = args.terms is not None and args.student_grad is not None
    class_weight = args.class_weight if has_labels else None
    single_block = block <= (_MAX_SINGLE_BLOCK if both_passes and not _is_general(args) else _BLOCK)
    block = block if single_block else _BLOCK
    has_z_loss = objective.z_loss_weight != 0
    launch_kernel(
        row_loss_kernel,
        (args.row_count,),
        args._replace(class_weight=class_weight),
        smoothing_weights=class_weight if objective.smoothing else None,
        nll_weight=float(objective.nll_weight) if has_labels else 0.0,
        teacher_nll_weight=float(objective.teacher_nll_weight) if has_labels else 0.0,
        kl_weight=float(objective.kl_weight),
        reverse_kl_weight=float(objective.reverse_kl_weight),
        smoothing=float(objective.smoothing),
        inverse_temperature=1 / objective.temperature,
        jsd_weight=float(objective.jsd_weight),
        z_loss_weight=float(objective.z_loss_weight),
        logit_scale=_omit_neutral(objective.logit_scale, 1),
        softcap=_omit_neutral(objective.softcap, math.inf),
        teacher_logit_scale=_omit_neutral(objective.teacher_logit_scale, 1),
        teacher_softcap=_omit_neutral(objective.teacher_softcap, math.inf),
        HAS_LABELS=has_labels,
        HARD=not soft or ((has_labels or has_z_loss) and objective.temperature != 1),
        FORWARD_KL=soft and objective.kl_weight != 0,
        JSD=soft and objective.jsd_weight != 0,
        Z_LOSS=has_z_loss,
        MUTUAL=soft and (objective.teacher_nll_weight != 0 or objective.reverse_kl_weight != 0),
        SINGLE_BLOCK=single_block,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16),
        maxnreg=128,  # without it, ptxas spills to raise occupancy
        sanitize_overflow=False,
    )
