"""Validate an update's tensors, make them contiguous, and dispatch them to a backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conmt_kernels import backends
from conmt_kernels.backends.reference import updates as reference
from conmt_kernels.backends.segments import UpdateBuffers, UpdateOptions, build_update_primitive
from conmt_kernels.losses.checks import FLOAT_DTYPES
from conmt_kernels.storage import are_kernel_compatible


def run_update(buffers: UpdateBuffers, options: UpdateOptions, backend: str | None) -> None:
    dtype = _validate_buffers(buffers, options.lr.device)
    if not buffers.params:
        return
    backend = backends.resolve_backend_name(backend, options.lr.device, dtype)
    tensors = [tensor for field in buffers for tensor in field]
    tensors += [scalar for scalar in options if isinstance(scalar, Tensor)]
    if backend == backends.REFERENCE or not are_kernel_compatible(tensors):
        with torch.no_grad():
            reference.apply_update(buffers, options)
    elif torch.compiler.is_compiling():
        _update_through_dispatcher(buffers, options, backend)
    else:
        _update_with_kernels(buffers, options, backend)
    if not torch.compiler.is_compiling():
        # Inside an autocast block, the next pass would read its cached casts of the old weights.
        torch.clear_autocast_cache()


def _validate_buffers(buffers: UpdateBuffers, device: torch.device) -> torch.dtype:
    """Return the compute dtype: float64 if any tensor has it, else float32."""
    shapes = [param.shape for param in buffers.params]
    dtypes = set()
    for field, tensors in zip(UpdateBuffers._fields, buffers, strict=True):
        required = field in ("grads", "out") or (field == "steps" and bool(buffers.first_moments))
        if (tensors or required) and len(tensors) != len(shapes):
            raise ValueError(
                f"len({field}) ({len(tensors)}) must equal len(params) ({len(shapes)})"
            )
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor) or tensor.is_sparse:
                raise TypeError(f"{field}[{index}] must be a dense tensor")
            if field == "steps":
                if tensor.numel() != 1:
                    raise ValueError(f"steps[{index}] must have 1 element; got {tensor.numel()}")
                if tensor.dtype != torch.float32:
                    raise ValueError(f"steps[{index}] must be float32; got {tensor.dtype}")
            elif tensor.shape != shapes[index]:
                raise ValueError(
                    f"the shapes of {field}[{index}] ({list(tensor.shape)}) and params[{index}] "
                    f"({list(shapes[index])}) must be equal"
                )
            if tensor.device != device:
                raise ValueError(
                    f"{field}[{index}] must be on {device}, like params[0]; got {tensor.device}"
                )
            dtypes.add(tensor.dtype)
    for dtype in dtypes:
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"all tensors must be real floating point; got {dtype}")
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _list_written_fields(buffers: UpdateBuffers, options: UpdateOptions) -> list[str]:
    fields = ["out", "low_precision", "compensations"]
    if options.zero_grads:
        fields.append("grads")
    if buffers.first_moments:
        fields += ["first_moments", "second_moments", "steps"]
    return fields


def _collect_tensors(buffers: UpdateBuffers, fields: list[str]) -> list[Tensor]:
    return [tensor for field in fields for tensor in getattr(buffers, field)]


def _update_with_kernels(buffers: UpdateBuffers, options: UpdateOptions, backend: str) -> None:
    fields = _list_written_fields(buffers, options)
    written = _collect_tensors(buffers, fields)
    if all(all(map(Tensor.is_contiguous, tensors)) for tensors in buffers):
        backends.BACKENDS[backend].launch(
            build_update_primitive(buffers, options), options.lr.device
        )
        torch.autograd.graph.increment_version(written)  # autograd does not track kernel writes
        return
    with torch.no_grad():
        contiguous = UpdateBuffers(
            *([tensor.contiguous() for tensor in tensors] for tensors in buffers)
        )
        _update_with_kernels(contiguous, options, backend)
        for tensor, result in zip(written, _collect_tensors(contiguous, fields), strict=True):
            if tensor is not result:
                tensor.copy_(result)


@torch.library.custom_op("conmt_kernels::update_", mutates_args=("written", "norm"))
def update_op(
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    slots: Sequence[int],
    lr: Tensor,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    norm: Tensor | None,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    max_norm: float,
    zero_grads: bool,
    backend: str,
) -> None:
    """`_update_with_kernels` as a custom op. Each tensor appears once, in `written` or `read`.

    `slots` holds, for each field of `UpdateBuffers`, its offset in `written + read`, or -1.
    """
    tensors = [*written, *read]
    param_count = len(tensors) // len({slot for slot in slots if slot >= 0})
    buffers = UpdateBuffers(
        *(tensors[slot : slot + param_count] if slot >= 0 else [] for slot in slots)
    )
    options = UpdateOptions(
        lr=lr,
        grad_scale=grad_scale,
        found_inf=found_inf,
        norm=norm,
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=weight_decay,
        max_norm=max_norm,
        zero_grads=zero_grads,
    )
    _update_with_kernels(buffers, options, backend)


def _update_through_dispatcher(
    buffers: UpdateBuffers, options: UpdateOptions, backend: str
) -> None:
    written_fields = _list_written_fields(buffers, options)
    read_fields = [field for field in UpdateBuffers._fields if field not in written_fields]
    if all(a is b for a, b in zip(buffers.params, buffers.out, strict=True)):
        read_fields = [field for field in read_fields if field != "params"]
    present = [field for field in written_fields + read_fields if getattr(buffers, field)]
    offsets = {field: index * len(buffers.params) for index, field in enumerate(present)}
    # Parameters that are updated in place share the slot of `out`, which is the first.
    slots = [offsets.get(field, 0 if field == "params" else -1) for field in UpdateBuffers._fields]
    written = _collect_tensors(buffers, written_fields)
    read = _collect_tensors(buffers, read_fields)
    with torch.no_grad():
        update_op(written, read, slots, *options, backend)
