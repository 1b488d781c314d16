"""A `Trainer` whose loss is L_N(x, y) + e · L_N(xᵢ, y) + w · L_W(x → xᵢ), with no full logits."""

import math
from collections.abc import Sized
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import IterableDataset

from conmt_fast.config.defaults import MethodDefaults
from conmt_fast.config.options import MethodOptions
from conmt_fast.data.tokens import IGNORE_INDEX
from conmt_fast.hf.collator import PARAPHRASE_PREFIX, RewordingCollator, read_pair
from conmt_fast.hf.coverage import drop_unknown_targets, get_unknown_id
from conmt_fast.hf.model_calls import (
    build_decoder_input_ids,
    capture_head_inputs,
    get_router_loss,
    shift_causal_labels,
)
from conmt_fast.hf.output_layer import OutputLayer, read_output_layer
from conmt_fast.runtime.errors import UserError, import_extra
from conmt_kernels.backends.primitives import Objective
from conmt_kernels.losses.call import LogitsInput
from conmt_kernels.losses.output_layer import compute_output_losses

_Trainer: Any = import_extra("transformers", "trainer").Trainer
_KL_WEIGHT = MethodDefaults().kl_weight


def _concatenate_variants(inputs: dict[str, Tensor], key: str, padding: int) -> Tensor:
    halves = inputs[key], inputs[PARAPHRASE_PREFIX + key]
    length = max(half.shape[1] for half in halves)
    return torch.cat([functional.pad(h, (0, length - h.shape[1]), value=padding) for h in halves])


def _freeze_sinusoids(model: nn.Module) -> None:
    """Transformers loads Marian's positions as trainable, but omits them when it saves."""
    for module in model.modules():
        if type(module).__name__.endswith("SinusoidalPositionalEmbedding"):
            module.requires_grad_(False)


class ConsistencyTrainer(_Trainer):
    """Accepts the arguments of `Trainer`. `data_collator` must be a `RewordingCollator`."""

    loss_is_scaled_for_ga = True  # `compute_loss` divides by the token count of the whole update

    def __init__(
        self,
        *args: Any,
        kl_weight: float = _KL_WEIGHT,
        equivalent_weight: float = MethodOptions.equivalent_weight,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise UserError("FSDP, DeepSpeed and n_gpu > 1 are unsupported; use torchrun with DDP")
        if getattr(self.args, "predict_with_generate", False):
            raise UserError(
                "predict_with_generate is unsupported; leave it out, and score the trained model "
                "with conmt_fast.api.audit or Seq2SeqTrainer"
            )
        if self.compute_loss_func is not None:
            raise UserError("compute_loss_func would not apply to training; leave it out")
        peft_configs = getattr(self.model, "peft_config", {}).values()
        if any(config.is_prompt_learning for config in peft_configs):
            raise UserError("PEFT's prompt and prefix tuning are unsupported; use LoRA")
        _freeze_sinusoids(self.model)
        self.args.remove_unused_columns = False  # the collator reads the text columns
        self.model_accepts_loss_kwargs = True  # so that `Trainer` counts `num_items_in_batch`
        self._objective = Objective(
            nll_weight=equivalent_weight,
            teacher_nll_weight=1.0,
            kl_weight=kl_weight,
            smoothing=self.args.label_smoothing_factor,
        )
        self._output_layer: OutputLayer | None = None
        self._rejected_label: int | None = None

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        _freeze_sinusoids(model)
        return model

    def get_train_dataloader(self) -> Any:
        if isinstance(self.data_collator, RewordingCollator):
            tokenizer = self.data_collator.tokenizer
            dataset: Any = self.train_dataset
            if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
                self.train_dataset: Any = drop_unknown_targets(dataset, tokenizer)
            else:  # it cannot be read in advance
                self._rejected_label = get_unknown_id(tokenizer)
        return super().get_train_dataloader()

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        return super()._get_train_sampler(self._expose_lengths(dataset))

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        return super()._get_eval_sampler(self._expose_lengths(eval_dataset))

    def _expose_lengths(self, dataset: Any) -> Any:
        """Return what a sampler by length expects, with each pair's characters as its tokens."""
        uses_lengths = self.args.train_sampling_strategy in ("group_by_length", "batch_rebalance")
        if not uses_lengths or not isinstance(dataset, Sized):
            return dataset
        processor = self.processing_class
        key = "input_ids" if processor is None else processor.model_input_names[0]
        pairs = (read_pair(cast(Any, dataset)[index]) for index in range(len(dataset)))
        return [{key: range(len(source) + len(target))} for source, target in pairs]

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        if not model.training:  # evaluation reports the model's default loss on the sources
            batch = {k: v for k, v in inputs.items() if not k.startswith(PARAPHRASE_PREFIX)}
            if self.model.config.is_encoder_decoder:  # label smoothing removes `labels`
                batch["decoder_input_ids"] = build_decoder_input_ids(self.model, batch["labels"])
            # Encoder-decoders ignore `num_items_in_batch`, but if it is set, `Trainer` multiplies
            # their loss by the world size.
            return super().compute_loss(model, batch, return_outputs, num_items_in_batch=None)
        if PARAPHRASE_PREFIX + "labels" not in inputs:
            raise UserError("the batch has no paraphrases; set data_collator=RewordingCollator()")

        if self._rejected_label is not None and (inputs["labels"] == self._rejected_label).any():
            raise UserError(
                "train_dataset has a target that is out of vocabulary; filter such examples out, "
                "or pass a dataset with a length, from which they are dropped"
            )

        layer = self._get_output_layer()
        states, labels, router_loss = self._run_model(model, inputs)
        weight, bias = layer.weight, layer.bias
        dtype = self._get_matmul_dtype(weight)
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        teacher, student = (LogitsInput(half, weight, bias) for half in states.to(dtype).chunk(2))

        token_count = torch.as_tensor(len(labels), device=states.device)
        if num_items_in_batch is not None:
            token_count = torch.as_tensor(num_items_in_batch, device=states.device)
            if self.args.average_tokens_across_devices:  # gradients are averaged over the ranks
                token_count = token_count / self.accelerator.num_processes
        scale = 1 / token_count.float()
        softcap = layer.softcap or math.inf
        objective = self._objective._replace(
            logit_scale=layer.logit_scale,
            softcap=softcap,
            teacher_logit_scale=layer.logit_scale,
            teacher_softcap=softcap,
        )
        loss = compute_output_losses(student, teacher, labels, objective, scale).loss
        return loss if router_loss is None else loss + len(labels) * scale * router_loss

    def _run_model(self, model: nn.Module, inputs: dict) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the labeled positions' hidden states, the labels of one half, and the router loss.

        The sources' states precede the paraphrases'. Both halves have the same label order.
        """
        labels = _concatenate_variants(inputs, "labels", IGNORE_INDEX)
        batch = {k: _concatenate_variants(inputs, k, 0) for k in ("input_ids", "attention_mask")}
        if self.model.config.is_encoder_decoder:
            batch["decoder_input_ids"] = build_decoder_input_ids(self.model, labels)
        else:
            labels = shift_causal_labels(labels)
        with capture_head_inputs(self.model) as head_inputs:
            output = model(**batch, use_cache=False, return_dict=True)
        (states,) = head_inputs
        is_labeled = labels != IGNORE_INDEX
        return (
            states[is_labeled],
            labels[is_labeled].chunk(2)[0],
            get_router_loss(self.model, output),
        )

    def _get_output_layer(self) -> OutputLayer:
        """Read it once for each model, since `model_init` may replace the model."""
        if self._output_layer is None or self._output_layer.model is not self.model:
            self._output_layer = read_output_layer(self.model, from_head_input=True)
        return self._output_layer

    def _get_matmul_dtype(self, weight: Tensor) -> torch.dtype:
        if self.args.bf16:
            return torch.bfloat16
        return torch.float16 if self.args.fp16 else weight.dtype
