"""Validate the losses' arguments, because the kernels receive raw pointers and check nothing."""

import torch
from torch import Tensor

from conmt_kernels.losses.call import LogitsInput

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MASK_DTYPES = (torch.bool, *_LABEL_DTYPES)
# A larger vocabulary counts as a padded one if it is aligned, and its excess is below the maximum.
_PADDING_MULTIPLE = 8
_MAX_PADDING = 1024


def _build_type_error(name: str, value: object) -> TypeError:
    return TypeError(f"{name} must be a tensor; got {type(value).__name__}")


def _validate_logits_input(inputs: LogitsInput, name: str) -> int:
    """Return the vocabulary size."""
    activations, weight, bias = inputs
    for tensor in inputs:
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise _build_type_error(f"each {name} input", tensor)
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} tensors must be floating point; got {tensor.dtype}")
    if activations.dim() == 0 or activations.shape[-1] == 0:
        raise ValueError(
            f"{name} input must have a nonempty last dimension; got shape {list(activations.shape)}"
        )
    if weight is None:
        return activations.shape[-1]
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != activations.shape[-1]:
        raise ValueError(
            f"{name} weight must have shape [vocab_size, {activations.shape[-1]}] "
            f"with vocab_size > 0; got {list(weight.shape)}"
        )
    # Transformers keeps the bias of Marian and BART as one row.
    if bias is not None and bias.shape not in (weight.shape[:1], (1, weight.shape[0])):
        raise ValueError(f"{name} bias must have shape [{len(weight)}]; got {list(bias.shape)}")
    return weight.shape[0]


def _validate_padding(vocab_size: int, teacher_vocab_size: int) -> None:
    larger, smaller = max(vocab_size, teacher_vocab_size), min(vocab_size, teacher_vocab_size)
    if larger % _PADDING_MULTIPLE or larger - smaller >= _MAX_PADDING:
        raise ValueError(
            f"the vocabulary sizes of the teacher ({teacher_vocab_size}) and the student "
            f"({vocab_size}) must be equal, or the larger must be the smaller padded to a multiple "
            f"of {_PADDING_MULTIPLE} by fewer than {_MAX_PADDING} classes; if the first "
            f"{smaller} classes are the same, slice the larger one"
        )


def validate_class_weight(
    class_weight: Tensor, student: LogitsInput, target: Tensor | None
) -> None:
    if target is None:
        raise ValueError("class_weight applies to the cross-entropy, so it needs a target")
    if not isinstance(class_weight, Tensor):
        raise _build_type_error("class_weight", class_weight)
    if class_weight.shape != (student.vocab_size,):
        raise ValueError(
            f"class_weight must have shape [{student.vocab_size}]; got {list(class_weight.shape)}"
        )
    if class_weight.device != target.device:
        raise ValueError(f"class_weight must be on {target.device}; got {class_weight.device}")
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weight requires a gradient, but is not differentiable; detach it")


def validate_loss_arguments(
    student: LogitsInput,
    teacher: LogitsInput | None,
    target: Tensor | None,
    mask: Tensor | None,
    reduction: str,
) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction ({reduction!r}) must be 'mean', 'sum' or 'none'")

    vocab_size = _validate_logits_input(student, "student")
    token_shape = student.activations.shape[:-1]
    if teacher is not None:
        teacher_vocab_size = _validate_logits_input(teacher, "teacher")
        teacher_shape = (*teacher.activations.shape[:-1], teacher_vocab_size)
        if teacher_shape[:-1] != token_shape:
            raise ValueError(
                f"the shapes of the teacher logits ({list(teacher_shape)}) and the student logits "
                f"({[*token_shape, vocab_size]}) must be equal"
            )
        if teacher_vocab_size != vocab_size:
            _validate_padding(vocab_size, teacher_vocab_size)
    for name, tensor, dtypes in (("target", target, _LABEL_DTYPES), ("mask", mask, _MASK_DTYPES)):
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise _build_type_error(name, tensor)
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name}.dtype must be {dtypes[0]}; got {tensor.dtype}")
        if tensor.shape != token_shape:
            raise ValueError(
                f"{name}.shape must be {list(token_shape)}, the shape of the logits without the "
                f"last dimension; got {list(tensor.shape)}"
            )
    device = student.activations.device
    for tensor in (*student[1:], *(teacher or ()), target, mask):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"all tensors must be on one device; got {device} and {tensor.device}")
