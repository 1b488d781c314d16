"""The linear losses, in chunks of rows: projection, `RowLoss`, and the gradient matmuls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from conmt_kernels import backends
from conmt_kernels.backends.interface import Backend
from conmt_kernels.losses.autocast import is_autocast_enabled
from conmt_kernels.losses.call import LogitsInput, LossCall, Operands
from conmt_kernels.losses.row_loss import allocate_terms, launch_row_loss
from conmt_kernels.matmul import matmul, pad_vocabulary
from conmt_kernels.memory import allocate_tensor

# fp16 logit gradients are scaled to this maximum: 1 / vocab_size stays a normal number, and the
# teacher's gradient, which can exceed 1, does not overflow.
_FP16_MAX_GRAD = 2.0**10
_MAX_LOGSUMEXP = 32  # of usual logits; fp16 overflows only at 64 times as much


class LinearLosses(NamedTuple):
    terms: Tensor  # [row_count, RowTerms]
    grads: Operands
    factor: Tensor | None  # `grads` must still be multiplied by it


def get_chunk_size(row_count: int, vocab_size: int, hidden_size: int, on_cpu: bool) -> int:
    """Return the rows per chunk: few enough to stay in cache, enough to amortize the weight."""
    element_budget = 1 << (23 if on_cpu else 26)
    max_chunk_size = max(element_budget // vocab_size, hidden_size, 256)
    chunk_count = max(1, -(-row_count // max_chunk_size))
    return max(1, -(-row_count // (16 * chunk_count))) * 16


class _Projection:
    """The student's or the teacher's operands in the logits' dtype, and their gradient buffers."""

    def __init__(
        self,
        backend: Backend,
        inputs: Any,
        needs_grad: Any,
        dtype: torch.dtype,
        chunk_size: int,
        fp32_grads: bool,
    ) -> None:
        self.backend = backend
        self.hidden = inputs.activations.to(dtype).contiguous()
        # The padding's logits are 0. `RowLoss` skips them, so they are also their gradient.
        self.vocab_size = len(inputs.weight)
        self.weight = pad_vocabulary(backend, inputs.weight.to(dtype)).contiguous()
        self.bias = None
        if inputs.bias is not None:
            self.bias = pad_vocabulary(backend, inputs.bias.to(dtype)).contiguous()
        self.logits_buffer = allocate_tensor(
            self.hidden, min(chunk_size, len(self.hidden)), len(self.weight)
        )
        self.requires_grad = any(needs_grad)

        # Accumulating over chunks or scaled fp16 values needs fp32. Otherwise, round once, here.
        fp32_grads = fp32_grads or len(self.hidden) > chunk_size or dtype == torch.float16
        weight_dtype = torch.float32 if fp32_grads or inputs.weight.dtype != dtype else dtype
        self.hidden_grad = self.weight_grad = self.bias_grad = None
        if needs_grad.activations:
            self.hidden_grad = allocate_tensor(self.hidden, *self.hidden.shape, dtype=torch.float32)
        if needs_grad.weight:
            self.weight_grad = allocate_tensor(self.weight, *self.weight.shape, dtype=weight_dtype)
        if needs_grad.bias:
            self.bias_grad = self.weight.new_zeros(len(self.weight), dtype=torch.float32)

    def compute_logits(self, chunk: slice) -> Tensor:
        hidden = self.hidden[chunk]
        out = self.logits_buffer[: hidden.shape[0]]
        matmul(self.backend, hidden, self.weight.T, out=out, bias=self.bias)
        return out[:, : self.vocab_size]

    def add_gradients(self, chunk: slice, row_count: int) -> None:
        """Accumulate from the logit gradients, with which `RowLoss` has overwritten the logits."""
        logit_grad = self.logits_buffer[:row_count]
        if self.hidden_grad is not None:
            matmul(self.backend, logit_grad, self.weight, out=self.hidden_grad[chunk])
        if self.weight_grad is not None:
            matmul(
                self.backend,
                logit_grad.T,
                self.hidden[chunk],
                out=self.weight_grad,
                accumulate=chunk.start > 0,
                bias_grad=self.bias_grad,
            )
        elif self.bias_grad is not None:
            self.bias_grad += logit_grad.sum(0, dtype=torch.float32)

    def get_gradients(self) -> tuple[Tensor | None, ...]:
        padded = self.weight_grad, self.bias_grad
        return self.hidden_grad, *(x if x is None else x[: self.vocab_size] for x in padded)


def compute_linear_losses(
    call: LossCall, needs_grad: Operands, scale: Tensor | None, fp32_grads: bool = False
) -> LinearLosses:
    """Return each row's terms, and the gradients of the sum of row losses times `scale`."""
    device_type = call.student.activations.device.type
    if is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return compute_linear_losses(call, needs_grad, scale, fp32_grads)
    is_valid = call.get_valid_mask()
    if is_valid is None:
        return _compute_chunked(call, needs_grad, scale, fp32_grads)
    if not backends.BACKENDS[call.options.backend].is_host_memory:
        # A masked row's NaN would reach the weight's gradient as 0 * NaN.
        masked_call = _map_activations(call, lambda x: torch.where(is_valid[:, None], x, 0))
        return _compute_chunked(masked_call, needs_grad, scale, fp32_grads)
    if is_valid.all():
        return _compute_chunked(call, needs_grad, scale, fp32_grads)

    # On the host, counting the valid rows needs no sync, so the matmuls skip the other rows.
    valid_indices = is_valid.nonzero()[:, 0]
    labels = None if call.labels is None else call.labels[valid_indices]
    call = _map_activations(call, lambda x: x.index_select(0, valid_indices))
    if scale is not None and scale.dim():
        scale = scale[valid_indices]
    terms, grads, factor = _compute_chunked(
        call._replace(labels=labels, mask=None), needs_grad, scale, fp32_grads
    )

    def scatter_rows(values: Tensor | None) -> Any:
        if values is None:
            return None
        out = values.new_zeros(len(is_valid), values.shape[1])
        return out.index_copy_(0, valid_indices, values)

    grads = grads._replace(student=scatter_rows(grads.student), teacher=scatter_rows(grads.teacher))
    return LinearLosses(scatter_rows(terms), grads, factor)


def _map_activations(call: LossCall, transform: Any) -> LossCall:
    def map_input(inputs: LogitsInput) -> LogitsInput:
        return inputs._replace(activations=transform(inputs.activations))

    teacher = None if call.teacher is None else map_input(call.teacher)
    return call._replace(student=map_input(call.student), teacher=teacher)


def _get_max_logit_grad(call: LossCall, needs_grad: Operands) -> float | Tensor:
    """Return an estimate of the largest gradient of a row's loss for a raw logit."""
    objective = call.options.objective
    nll: Any = abs(objective.nll_weight)
    if call.class_weight is not None:
        nll = nll * call.class_weight.abs().max()
    nll += abs(objective.teacher_nll_weight) + 2 * _MAX_LOGSUMEXP * abs(objective.z_loss_weight)
    kl = abs(objective.kl_weight) + abs(objective.reverse_kl_weight) + abs(objective.jsd_weight)
    teacher_scale = objective.teacher_logit_scale if any(needs_grad.get_teacher()) else 0
    return (nll + kl / objective.temperature) * max(objective.logit_scale, teacher_scale)


def _compute_chunked(
    call: LossCall, needs_grad: Operands, scale: Tensor | None, fp32_grads: bool
) -> LinearLosses:
    options = call.options
    backend = backends.BACKENDS[options.backend]
    terms = allocate_terms(call.student.activations)
    row_count = len(terms)
    vocab_size, hidden_size = call.get_operands().student_weight.shape
    chunk_size = get_chunk_size(row_count, vocab_size, hidden_size, terms.is_cpu)
    student = _Projection(
        backend, call.student, needs_grad.get_student(), options.dtype, chunk_size, fp32_grads
    )
    teacher = None
    if call.teacher is not None:
        teacher = _Projection(
            backend, call.teacher, needs_grad.get_teacher(), options.dtype, chunk_size, fp32_grads
        )

    factor = None
    if options.dtype == torch.float16 and row_count and any(needs_grad):
        scale = terms.new_ones(()) if scale is None else scale
        max_grad = scale.abs().max() * _get_max_logit_grad(call, needs_grad)
        factor = (max_grad / _FP16_MAX_GRAD).clamp_min(1e-30)
        scale = scale / factor

    for start in range(0, max(row_count, 1), chunk_size):  # zero rows still yield zero gradients
        chunk = slice(start, start + chunk_size)
        # The kernel overwrites the logits with their gradient.
        student_logits = student.compute_logits(chunk)
        teacher_logits = None if teacher is None else teacher.compute_logits(chunk)
        launch_row_loss(
            options,
            student=student_logits,
            teacher=teacher_logits,
            labels=None if call.labels is None else call.labels[chunk],
            mask=None if call.mask is None else call.mask[chunk],
            class_weight=call.class_weight,
            scale=scale[chunk] if scale is not None and scale.dim() else scale,
            terms=terms[chunk],
            student_grad=student_logits if student.requires_grad else None,
            teacher_grad=teacher_logits if teacher is not None and teacher.requires_grad else None,
        )
        student.add_gradients(chunk, len(student_logits))
        if teacher is not None:
            teacher.add_gradients(chunk, len(student_logits))

    grads = Operands(
        *student.get_gradients(), *(() if teacher is None else teacher.get_gradients())
    )
    return LinearLosses(terms, grads, factor)
