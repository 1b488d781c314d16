"""A pretrained encoder-decoder of Hugging Face Transformers, behind the `Model` interface."""

from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from conmt_fast.config.options import ModelOptions
from conmt_fast.data.tokens import MAX_POSITIONS, PAD_ID
from conmt_fast.generation.generator import SearchConfig
from conmt_fast.models.base import Model, TargetCollator, TransformersExport
from conmt_fast.models.config import NO_DROPOUT, DropoutConfig, ModelConfig
from conmt_fast.models.families import get_family, has_adapter, map_token_embedding
from conmt_fast.models.pretrained_files import get_position_tables, load_network, save_network
from conmt_fast.models.transformer import Embedding, Stack
from conmt_fast.runtime.errors import import_extra
from conmt_kernels.backends import get_default_backend
from conmt_kernels.layers import linear
from conmt_kernels.matmul import pad_vocabulary


def add_adapters(network: Any, rank: int) -> None:
    """Add LoRA (Hu et al. 2021) to every projection but the output, and freeze all else."""
    peft = import_extra("peft", "lora")
    output = network.get_output_embeddings()
    modules = network.named_modules()
    names = [name for name, m in modules if isinstance(m, nn.Linear) and m is not output]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names)
    peft.inject_adapter_in_model(config, network)


def merge_adapters(network: Any) -> None:
    for name, module in list(network.named_modules()):
        if has_adapter(module):
            module.merge()
            network.set_submodule(name, module.get_base_layer())
    vars(network).pop("peft_config", None)


class PretrainedModel(Model):
    search_batch_fraction = 0.5

    def __init__(
        self,
        network: Any,
        dropout: DropoutConfig = NO_DROPOUT,
        adapter_rank: int = 0,
        fixed_inputs: bool = False,
    ) -> None:
        super().__init__(dropout)
        self.network = network
        self._family = get_family(network.config.model_type)
        self._starts_from_zero = False
        if self._family.has_fixed_inputs:
            for table in get_position_tables(network):
                table.requires_grad_(not fixed_inputs)
            self._starts_from_zero = fixed_inputs and not self._get_start_vector().any()
        if adapter_rank:
            add_adapters(network, adapter_rank)
        size = network.config.d_model
        self.config = ModelConfig(  # the sizes of L_S's decoder
            vocab_size=len(self.output_weight),
            encoder_layers=0,
            decoder_layers=0,
            hidden_size=size,
            head_count=next(n for n in range(max(size // 64, 1), 0, -1) if size % n == 0),
            ffn_dim=4 * size,
            pre_norm=True,
            adapter_rank=adapter_rank,
        )
        self.train()

    @classmethod
    def from_options(
        cls, options: ModelOptions, max_length: int, tokenizer: Any, dropout: DropoutConfig
    ) -> Self:
        network = load_network(tokenizer.directory)
        return cls(network, dropout, options.lora or 0, tokenizer.setup.fixed_inputs)

    @classmethod
    def from_config(cls, config: ModelConfig, tokenizer: Any, dropout: DropoutConfig) -> Self:
        network = load_network(tokenizer.directory)
        return cls(network, dropout, config.adapter_rank, tokenizer.setup.fixed_inputs)

    def map_encoder(self) -> Stack:
        return self._family.map_stack(self.network, False)

    def map_decoder(self) -> Stack:
        return self._family.map_stack(self.network, True)

    def map_sinusoidal_embedding(self) -> Embedding:
        embedding = map_token_embedding(self.network.get_encoder())
        return embedding._replace(padding_idx=None, add_sinusoids=True)

    @property
    def output_weight(self) -> Tensor:
        return self.network.get_output_embeddings().weight

    @property
    def output_bias(self) -> Tensor | None:
        bias = getattr(self.network, "final_logits_bias", None)
        return None if bias is None else bias[0]

    @property
    def max_source_length(self) -> int:
        return getattr(self.network.config, "max_position_embeddings", MAX_POSITIONS)

    def _get_start_vector(self) -> Tensor:
        table = self.network.get_decoder().embed_tokens.weight
        return table.detach()[self.network.config.decoder_start_token_id]

    def _get_start_id(self, last_id: int) -> int:
        if self._family.starts_with_last_id:
            return last_id
        return self.network.config.decoder_start_token_id

    def get_target_collator(self, last_id: int) -> TargetCollator:
        return TargetCollator(PAD_ID if self._starts_from_zero else self._get_start_id(last_id))

    def prepare_for_inference(self) -> None:
        merge_adapters(self.network)
        if self._starts_from_zero:  # the softmax has trained this row
            self._get_start_vector().zero_()

    def get_decoder_prefix(self, search: SearchConfig) -> list[int]:
        return [self._get_start_id(search.last_id), *search.prefix_ids]

    def get_max_target_length(self, search: SearchConfig) -> int:
        return self.max_source_length - len(self.get_decoder_prefix(search))

    @cached_property
    def _padded_output_layer(self) -> tuple[Tensor, Tensor | None]:
        """The frozen weight becomes a view of the padded one, so the table is stored once."""
        backend = get_default_backend(self.output_weight)
        with torch.inference_mode(False), torch.no_grad():
            weight = pad_vocabulary(backend, self.output_weight.data)
            self.output_weight.data = weight[: self.config.vocab_size]
            bias = self.output_bias
            return weight, None if bias is None else pad_vocabulary(backend, bias)

    def project_output(self, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, *self._padded_output_layer)[:, : self.config.vocab_size]

    def export_transformers(
        self,
        tokenizer: Any,
        options: ModelOptions,
        search: SearchConfig,
        max_lengths: tuple[int, int],
    ) -> TransformersExport:
        start_id, *forced_ids = self.get_decoder_prefix(search)
        return TransformersExport(
            self.network,
            partial(save_network, self.network),
            tokenizer.hf_tokenizer,
            start_id,
            forced_ids,
            suppressed_ids=[i for i in search.get_suppressed_ids() if i not in forced_ids],
            origin="Fine-tuned",
            ctranslate2_loader=self._family.ctranslate2_loader,
            ctranslate2_config=self._family.ctranslate2_config,
            source_code=tokenizer.setup.tags.source_code,
            prefix=tokenizer.setup.tags.prefix,
        )
