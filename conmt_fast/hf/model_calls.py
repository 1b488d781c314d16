"""What a fused loss needs of a Transformers model's forward pass, in place of its logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from conmt_fast.data.tokens import IGNORE_INDEX
from conmt_fast.runtime.errors import UserError


def get_head(model: Any) -> nn.Linear:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UserError(f"the output layer ({type(head)}) must be an nn.Linear with no adapter")
    return head


@contextmanager
def capture_head_inputs(model: Any) -> Iterator[list[Tensor]]:
    """Collect the inputs of the output layer, and pass it only the first position of each sequence.

    The model's own forward method still runs, so DistributedDataParallel and PEFT work as usual.
    """
    inputs: list[Tensor] = []

    def capture_input(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        inputs.append(args[0])
        return (args[0][:, :1],)

    with get_head(model).register_forward_pre_hook(capture_input):
        yield inputs


def build_decoder_input_ids(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    config = model.config  # M2M-100 and NLLB
    previous = labels[:, :-1].where(labels[:, :-1] != IGNORE_INDEX, config.pad_token_id)
    return functional.pad(previous, (1, 0), value=config.decoder_start_token_id)


def shift_causal_labels(labels: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """Return the label that each position of a decoder-only model predicts."""
    return functional.pad(labels[:, 1:], (0, 1), value=ignore_index)


def get_router_loss(model: Any, output: Any, is_enabled: bool | None = None) -> Tensor | None:
    """Return the weighted load balancing loss, if a mixture of experts is set to add one.

    `is_enabled` is the call's `output_router_logits`, which overrides the config's.
    """
    config = model.config.get_text_config()
    if not (getattr(config, "output_router_logits", False) if is_enabled is None else is_enabled):
        return None
    weight = getattr(config, "router_aux_loss_coef", None)
    if weight is None or output.get("aux_loss") is None:
        raise UserError(
            f"the router loss of {config.model_type} is unsupported; to train without it, set "
            "output_router_logits=False"
        )
    return weight * output.aux_loss
