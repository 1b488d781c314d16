"""Read a Transformers model's output layer, in the terms of the fused losses.

Configs give one name several meanings: Granite divides its logits by `logits_scaling`, MiniCPM3 its
hidden states, and MPT ignores its `logit_scale`. So the scale and the cap are measured instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from conmt_fast.hf.model_calls import get_head
from conmt_fast.runtime.errors import UserError

PROBE_LENGTH = 4
# Raw logits: one that saturates any cap and absorbs any bias, and one far below any cap.
_LARGE_LOGIT = 2.0**60
_SMALL_LOGIT = 2.0**-4


@dataclass(frozen=True)
class OutputLayer:
    """The logits are `logit_scale * (hidden @ weight.T + bias)`, capped at `softcap`."""

    model: Any = field(repr=False)
    logit_scale: float
    softcap: float | None
    hidden_scale: float = 1.0  # the factor of `logit_scale` that the model applies before `weight`

    @property
    def weight(self) -> Tensor:
        return get_head(self.model).weight

    @property
    def bias(self) -> Tensor | None:
        bias: Tensor | None = get_head(self.model).bias
        if (final_bias := getattr(self.model, "final_logits_bias", None)) is not None:
            bias = final_bias[0] if bias is None else bias + final_bias[0]
        return bias if bias is None or self.hidden_scale == 1 else bias / self.hidden_scale

    @property
    def is_tied(self) -> bool:
        """Whether `weight` is also the input embedding."""
        return self.weight is self.model.get_input_embeddings().weight

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of a linear loss."""
        return {"bias": self.bias, "logit_scale": self.logit_scale, "softcap": self.softcap}

    @property
    def teacher_options(self) -> dict[str, Any]:
        """The keywords of `linear_kl_loss` for a teacher."""
        return {f"teacher_{name}": value for name, value in self.options.items()}


class Probe(NamedTuple):
    output: Any
    head_input: Tensor  # [PROBE_LENGTH, hidden_size]
    head_output: Tensor  # [PROBE_LENGTH, vocab_size], before it was replaced
    raw_logits: Tensor  # its replacement


def create_probe_ids(model: Any) -> Tensor:
    """The lowest and the highest ids are often special, such as padding with a zero embedding."""
    vocab_size = get_head(model).out_features
    ids = (vocab_size // 3 + torch.arange(PROBE_LENGTH, device=model.device)) % vocab_size
    return ids[None]


def run_probe(model: Any, replace_logits: Callable[[Tensor], Tensor], **inputs: Any) -> Probe:
    """Run `model` in evaluation mode, on `create_probe_ids`, with its head's output replaced."""
    calls = []

    def replace_output(_: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        raw_logits = replace_logits(output[0].to(torch.promote_types(output.dtype, torch.float32)))
        calls.append((args[0][0], output[0], raw_logits))
        return raw_logits[None].clone()  # the model may change it in place

    ids = create_probe_ids(model)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with (
            get_head(model).register_forward_hook(replace_output),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),  # LayerDrop draws in evaluation mode too
        ):
            output = model(**inputs, use_cache=False, return_dict=True)
    finally:
        for module, is_training in modes:
            module.training = is_training
    if len(calls) != 1 or output.logits.shape[1:] != calls[0][1].shape:
        raise build_mismatch_error(model, "its logits are not one call of its output layer")
    return Probe(output, *calls[0])


def build_mismatch_error(model: Any, cause: str) -> UserError:
    return UserError(f"the fused losses cannot serve {type(model).__name__}: {cause}")


def is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare each row, within a few roundings to `dtype` of its largest finite value."""
    largest = expected.abs().nan_to_num(posinf=0).amax(-1, keepdim=True)
    tolerance = 4 * max(torch.finfo(dtype).eps, 1e-5) * largest
    return bool(((actual == expected) | ((actual - expected).abs() <= tolerance)).all())


def _insert_test_logits(logits: Tensor) -> Tensor:
    """Keep the model's logits at position 0, and span -1,490 to 1,490 at position 3."""
    logits = logits.clone()
    logits[1], logits[2] = _LARGE_LOGIT, _SMALL_LOGIT
    logits[3] = torch.linspace(-8, 8, logits.shape[1]).sinh()
    return logits


def _measure_transform(model: Any, probe: Probe) -> OutputLayer:
    large, small = (float(row.median()) for row in probe.output.logits[0, 1:3])
    if large > math.sqrt(_LARGE_LOGIT):
        return OutputLayer(model, large / _LARGE_LOGIT, None)
    scale = large * math.atanh(small / large) / _SMALL_LOGIT if 0 < small < large else math.nan
    return OutputLayer(model, 1.0 if abs(scale - 1) < 1e-6 else scale, large)


@torch.no_grad()
def _validate_layer(layer: OutputLayer, probe: Probe) -> None:
    head = get_head(layer.model)
    projected = functional.linear(probe.head_input.to(head.weight), head.weight, head.bias)
    expected = layer.logit_scale * (
        probe.raw_logits + getattr(layer.model, "final_logits_bias", 0.0)
    )
    if layer.softcap is not None:
        expected = layer.softcap * (expected / layer.softcap).tanh()
    logits = probe.output.logits[0]
    # Under autocast, the head's output is less precise than its weight.
    dtype = max(projected.dtype, probe.head_output.dtype, key=lambda x: torch.finfo(x).eps)
    if not (
        is_close(probe.head_output, projected, dtype) and is_close(logits, expected, logits.dtype)
    ):
        cause = "its logits are not those of a linear layer with a scale and a tanh cap"
        raise build_mismatch_error(layer.model, cause)


def _measure_hidden_scale(model: Any, probe: Probe) -> float:
    key = "decoder_hidden_states" if model.config.is_encoder_decoder else "hidden_states"
    head_input = probe.head_input.cpu().double()
    hidden = probe.output[key][-1][0].cpu().double()
    if hidden.shape == head_input.shape:
        scale = float((head_input * hidden).sum() / (hidden * hidden).sum())
        if scale > 0 and is_close(head_input, scale * hidden, probe.head_input.dtype):
            return scale
    cause = "the input of its output layer is no multiple of its last hidden state"
    raise build_mismatch_error(model, cause)


def read_output_layer(model: Any, *, from_head_input: bool = False) -> OutputLayer:
    """Return the layer that maps the last hidden state of a causal or seq2seq model to its logits.

    With `from_head_input`, it maps the input of `model.get_output_embeddings()` instead, which T5
    has already scaled. It runs the model once, and raises `UserError` if the logits differ.
    """
    inputs: dict[str, Any] = {} if from_head_input else {"output_hidden_states": True}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = create_probe_ids(model)
    probe = run_probe(model, _insert_test_logits, **inputs)
    layer = _measure_transform(model, probe)
    _validate_layer(layer, probe)
    if from_head_input:
        return layer
    scale = _measure_hidden_scale(model, probe)
    return replace(layer, logit_scale=scale * layer.logit_scale, hidden_scale=scale)
