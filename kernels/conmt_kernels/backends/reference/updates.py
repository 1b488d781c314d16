"""The reference implementation of `Update`."""

import torch

from conmt_kernels.backends.reference import upcast
from conmt_kernels.backends.segments import UpdateBuffers, UpdateOptions


def apply_update(buffers: UpdateBuffers, options: UpdateOptions) -> None:
    factor = torch.ones_like(options.lr) if options.grad_scale is None else 1 / options.grad_scale
    should_update = torch.ones_like(options.lr, dtype=torch.bool)
    if options.found_inf is not None:
        should_update = options.found_inf == 0
    if options.norm is not None:
        squares = [(upcast(grad) * factor).square().sum() for grad in buffers.grads]
        options.norm.copy_(torch.stack(squares).sum().sqrt())
        should_update = should_update & options.norm.isfinite()
        factor = factor * (options.max_norm / (options.norm + 1e-6)).clamp(max=1)

    for index, (param, grad) in enumerate(zip(buffers.params, buffers.grads, strict=True)):
        new_param = upcast(param)
        if buffers.compensations:
            new_param = new_param + buffers.compensations[index]
        direction = upcast(grad) * factor
        if buffers.first_moments:
            first_moment = buffers.first_moments[index]
            second_moment = buffers.second_moments[index]
            step_count = buffers.steps[index].add_(should_update).to(new_param.dtype)
            new_first = upcast(first_moment).lerp(direction, 1 - options.beta1)
            first_moment.copy_(torch.where(should_update, new_first, first_moment))
            new_second = upcast(second_moment).lerp(direction**2, 1 - options.beta2)
            second_moment.copy_(torch.where(should_update, new_second, second_moment))
            denominator = (upcast(second_moment) / (1 - options.beta2**step_count)).sqrt()
            numerator = upcast(first_moment) / (1 - options.beta1**step_count)
            direction = numerator / (denominator + options.eps)
        elif buffers.second_moments:
            direction = direction / (upcast(buffers.second_moments[index]).sqrt() + options.eps)
        new_param = new_param * (1 - options.lr * options.weight_decay)
        new_param = torch.where(should_update, new_param - options.lr * direction, param)
        buffers.out[index].copy_(new_param)
        if buffers.compensations:
            compensation, rounded = buffers.compensations[index], buffers.out[index]
            error = torch.where(new_param == rounded, 0, new_param - rounded)
            compensation.copy_(torch.where(should_update, error, compensation))
        if buffers.low_precision:
            buffers.low_precision[index].copy_(new_param)
        if options.zero_grads:
            grad.zero_()
