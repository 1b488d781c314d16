"""Make a Transformers model compute its own loss with `linear_cross_entropy`."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conmt_fast.data.tokens import IGNORE_INDEX
from conmt_fast.hf.model_calls import (
    build_decoder_input_ids,
    capture_head_inputs,
    get_router_loss,
    shift_causal_labels,
)
from conmt_fast.hf.output_layer import (
    build_mismatch_error,
    create_probe_ids,
    is_close,
    read_output_layer,
    run_probe,
)
from conmt_kernels import cross_entropy, linear_cross_entropy

_PROBE_ITEM_COUNT = 11  # unlike any count of the probe's labels


class _LossConvention(NamedTuple):
    shifts_labels: bool
    uses_item_count: bool  # it divides by `num_items_in_batch`, if that is given


def _detect_convention(model: Any, logit_scale: float) -> _LossConvention:
    """Return the convention that gives the model's own loss on a probe, or raise `UserError`."""

    def draw_logits(logits: Tensor) -> Tensor:
        values = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return (4 / logit_scale * values).to(logits)

    labels = create_probe_ids(model).flip(1)
    inputs: dict[str, Any] = {"labels": labels}
    parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        inputs["num_items_in_batch"] = _PROBE_ITEM_COUNT
    probe = run_probe(model, draw_logits, **inputs)
    if model.config.is_encoder_decoder:
        ids = build_decoder_input_ids(model, labels)
        states = run_probe(model, draw_logits, decoder_input_ids=ids).head_input
        if not is_close(states, probe.head_input, states.dtype):
            raise build_mismatch_error(model, "its decoder does not read the shifted labels")

    logits = probe.output.logits
    router_loss = get_router_loss(model, probe.output)
    expected = float(probe.output.loss) - (0 if router_loss is None else float(router_loss))
    for shifts_labels in (True, False):
        target = (shift_causal_labels(labels) if shifts_labels else labels).to(logits.device)
        total = float(cross_entropy(logits, target, reduction="sum"))
        for count in (int((target != IGNORE_INDEX).sum()), _PROBE_ITEM_COUNT):
            if abs(total / count - expected) <= 1e-5 * expected:
                return _LossConvention(shifts_labels, count == _PROBE_ITEM_COUNT)
    raise build_mismatch_error(model, "its loss is not the cross-entropy of its logits")


class _FusedForward:
    """Replaces `model.forward`. Unlike a closure, it follows its model through `copy.deepcopy`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layer = read_output_layer(model, from_head_input=True)
        self.convention = _detect_convention(model, self.layer.logit_scale)
        self.original_forward = model.forward
        self.parameter_names = list(inspect.signature(model.forward).parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` select their inputs by it."""
        return inspect.signature(self.original_forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        inputs = dict(zip(self.parameter_names, args, strict=False)) | kwargs
        labels = inputs.pop("labels", None)
        if labels is None or not (model.training or torch.is_grad_enabled()):
            return self.original_forward(*args, **kwargs)

        decoder_inputs = inputs.get("decoder_input_ids"), inputs.get("decoder_inputs_embeds")
        if model.config.is_encoder_decoder and all(x is None for x in decoder_inputs):
            inputs["decoder_input_ids"] = build_decoder_input_ids(model, labels)
        return_dict = inputs.pop("return_dict", None)
        with capture_head_inputs(model) as head_inputs:
            output = self.original_forward(**inputs, return_dict=True)
        (states,) = head_inputs
        loss = self._compute_loss(states, labels, inputs)
        router_loss = get_router_loss(model, output, inputs.get("output_router_logits"))
        if router_loss is not None:
            loss = loss + router_loss.to(loss.device)
        output = type(output)(**{**output, "loss": loss, "logits": None})
        is_dict = model.config.return_dict if return_dict is None else return_dict
        return output if is_dict else output.to_tuple()

    def _compute_loss(self, states: Tensor, labels: Tensor, inputs: dict[str, Any]) -> Tensor:
        ignore_index = inputs.get("ignore_index", IGNORE_INDEX)
        if self.convention.shifts_labels:
            shifted = inputs.get("shift_labels")
            labels = shift_causal_labels(labels, ignore_index) if shifted is None else shifted
        item_count = inputs.get("num_items_in_batch") if self.convention.uses_item_count else None
        weight = self.layer.weight
        loss = linear_cross_entropy(
            states.to(weight.device),
            weight,
            labels.to(weight.device),
            ignore_index=ignore_index,
            reduction="mean" if item_count is None else "sum",
            **self.layer.options,
        )
        return loss if item_count is None else loss / torch.as_tensor(item_count).to(loss.device)


def fuse_loss[Model](model: Model) -> Model:
    """Make a causal or seq2seq `model` compute its loss without the full logits, and return it.

    A call with `labels` then returns None for `logits`, except in evaluation mode under `no_grad`.
    It raises `UserError` if the fused loss would differ from the model's own.
    """
    # PEFT's wrapper may change the labels, and then calls the base model's `forward`.
    base_model: Any = getattr(model, "get_base_model", lambda: model)()
    base_model.forward = _FusedForward(base_model)
    return model
