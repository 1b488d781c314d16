"""The interface of a translation model. No other file tests a model's class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from conmt_fast.config import registry
from conmt_fast.config.options import ModelOptions
from conmt_fast.data import tokens
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokens import MAX_POSITIONS, PAD_ID, PackedTokens
from conmt_fast.generation.generator import (
    DecoderState,
    Hypothesis,
    SearchConfig,
    SequenceGenerator,
)
from conmt_fast.generation.strategies import run_beam_search, run_sampling
from conmt_fast.models.config import NO_DROPOUT, DropoutConfig, ModelConfig
from conmt_fast.models.transformer import Embedding, EncoderOutput, Stack
from conmt_kernels.layers import linear


class TargetCollator:
    """Packs targets as the input and labels of `Model.decode`. It can be sent to a worker."""

    is_random = False  # whether it draws from `rng`

    def __init__(self, start_id: int) -> None:
        self._start_id = start_id

    def collate(
        self, sequences: PackedSequences, row_count: int, rng: np.random.Generator | None
    ) -> PackedTokens:
        """Without `rng`, every token is a label."""
        layout = tokens.create_layout(sequences, row_count)
        previous_ids = np.empty_like(sequences.ids)
        previous_ids[1:] = sequences.ids[:-1]
        previous_ids[layout.cu_seqlens[:-1]] = self._start_id
        return tokens.pack_tokens(layout, previous_ids, labels=sequences.ids)

    def count_labels(self, lengths: np.ndarray, rng: np.random.Generator | None) -> int:
        """Return the number of labels that `collate` makes with `rng` in the same state."""
        return int(lengths.sum())


class TransformersExport(NamedTuple):
    """A model as objects of Transformers, from which every export is written."""

    network: Any
    save: Callable[[Path], None]  # writes `network` to a directory
    tokenizer: Any
    start_id: int  # the decoder's first input
    forced_ids: list[int]  # its next inputs: the target language's code, or none
    suppressed_ids: list[int]  # those that stand for no text, except EOS and `forced_ids`
    origin: str  # for the model card
    ctranslate2_loader: str  # a class of ctranslate2.converters.transformers
    ctranslate2_config: Mapping[str, bool]  # what that loader reads from `network.config`
    source_code: str | None = None  # the tokenizer's `src_lang`
    prefix: str | None = None  # of each source; None if the tokenizer takes any text as it is


class Model(nn.Module, ABC):
    """A subclass owns the parameters, and maps them onto the stacks of transformer.py."""

    search_batch_fraction: ClassVar[float] = 1.0  # lower for a model with larger logits
    activation_checkpointing = False
    config: ModelConfig

    def __init__(self, dropout: DropoutConfig) -> None:
        super().__init__()
        self.dropout = dropout

    @classmethod
    @abstractmethod
    def from_options(
        cls, options: ModelOptions, max_length: int, tokenizer: Any, dropout: DropoutConfig
    ) -> Self:
        """Return the model as it is before training."""

    @classmethod
    @abstractmethod
    def from_config(cls, config: ModelConfig, tokenizer: Any, dropout: DropoutConfig) -> Self:
        """Return a model into which weights with this `config` can be loaded."""

    @classmethod
    def get_reverse_class(cls) -> type["Model"]:
        """Return the class of the target-to-source model, which must be able to sample."""
        return cls

    @abstractmethod
    def map_encoder(self) -> Stack: ...

    @abstractmethod
    def map_decoder(self) -> Stack: ...

    @abstractmethod
    def map_sinusoidal_embedding(self) -> Embedding:
        """Return the source's token embedding with sinusoidal positions."""

    @abstractmethod
    def export_transformers(
        self,
        tokenizer: Any,
        options: ModelOptions,
        search: SearchConfig,
        max_lengths: tuple[int, int],
    ) -> TransformersExport:
        """`max_lengths` are the token limits of a source and of a target."""

    @property
    @abstractmethod
    def output_weight(self) -> Tensor: ...

    @property
    def output_bias(self) -> Tensor | None:
        return None

    @property
    def max_source_length(self) -> int:
        return MAX_POSITIONS

    def configure_stack(self, stack: Stack) -> Stack:
        dropout = self.dropout if self.training else NO_DROPOUT
        checkpointing = self.activation_checkpointing
        return stack._replace(dropout=dropout, activation_checkpointing=checkpointing)

    def encode(self, source: PackedTokens, noise_std: float = 0.0) -> EncoderOutput:
        encoder = self.configure_stack(self.map_encoder())
        embedded = encoder.embedding(source.ids, source.varlen.positions, noise_std)
        return EncoderOutput(encoder.forward(embedded, source.varlen), source.varlen)

    def decode(self, encoding: EncoderOutput, target: PackedTokens) -> Tensor:
        """Return the hidden state that predicts each label of `target`."""
        decoder = self.configure_stack(self.map_decoder())
        embedded = decoder.embedding(target.ids, target.varlen.positions)
        return decoder.forward(embedded, target.varlen, encoding)

    def get_target_collator(self, last_id: int) -> TargetCollator:
        """`last_id` is the id that ends every target."""
        return TargetCollator(PAD_ID)  # a zero vector, as Marian's CTranslate2 conversion assumes

    def pack_source(self, sequences: PackedSequences) -> PackedTokens:
        """Pack on the model's device, outside of training."""
        device = self.output_weight.device
        row_count = tokens.pad_token_count(len(sequences.ids), device)
        return tokens.move_to_device(tokens.pack_source(sequences, row_count), device)

    def pack_target(self, sequences: PackedSequences) -> PackedTokens:
        device = self.output_weight.device
        row_count = tokens.pad_token_count(len(sequences.ids), device)
        collator = self.get_target_collator(int(sequences.ids[-1]))
        return tokens.move_to_device(collator.collate(sequences, row_count, rng=None), device)

    def prepare_for_inference(self) -> None:
        """Called once the weights are loaded and frozen, while they are still fp32."""

    @cached_property
    def frozen_decoder(self) -> Stack:
        return self.map_decoder()

    def get_max_target_length(self, search: SearchConfig) -> int:
        """Return the limit of a translation's tokens, including its EOS."""
        return MAX_POSITIONS

    def get_decoder_prefix(self, search: SearchConfig) -> list[int]:
        return [PAD_ID, *search.prefix_ids]

    def project_key_values(self, states: Tensor) -> list[Tensor]:
        return self.frozen_decoder.project_key_values(states)

    def compute_next_logits(self, ids: Tensor, state: DecoderState) -> Tensor:
        embedded = self.frozen_decoder.embedding(ids, state.cache_index.positions)
        return self.project_output(self.frozen_decoder.decode_step(embedded, state))

    def project_output(self, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, self.output_weight, self.output_bias)

    def compute_token_bytes(self) -> int:
        """Return the memory that a search needs for each token of each hypothesis."""
        one_state = self.output_weight.new_zeros(1, self.config.hidden_size)
        return sum(key_value.nbytes for key_value in self.project_key_values(one_state))

    def search(
        self, encoding: EncoderOutput, max_lengths: np.ndarray, search: SearchConfig
    ) -> list[list[Hypothesis]]:
        return run_beam_search(SequenceGenerator(self, *encoding, max_lengths, search), search)

    def sample(
        self,
        encoding: EncoderOutput,
        max_lengths: np.ndarray,
        search: SearchConfig,
        temperature: float,
        rng: np.random.Generator,
    ) -> list[list[list[int]]]:
        """Return `search.beam_size` random translations of each sentence."""
        generator = SequenceGenerator(self, *encoding, max_lengths, search)
        return run_sampling(generator, search, temperature, rng)


def get_model_class(options: ModelOptions) -> type[Model]:
    if options.pretrained is not None:
        return resolve_name(registry.PRETRAINED_MODEL)
    return resolve_name(registry.DECODERS[options.decoder])
