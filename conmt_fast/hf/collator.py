"""Batches that hold each pair twice: with its source, and with a paraphrase of that source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from conmt_fast.augmentation.pool import Sampler, validate_sampler_output
from conmt_fast.config.options import DEFAULT_SLIP_RATE
from conmt_fast.data.languages import get_base_code
from conmt_fast.data.readers.test_sets import read_typing_errors
from conmt_fast.data.tokenizers.pretrained import get_language_codes
from conmt_fast.data.tokens import IGNORE_INDEX
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.perturbations import PERTURBATIONS
from conmt_fast.text.typing_errors import perturb_for_training

PARAPHRASE_PREFIX = "reworded_"  # of the batch keys that hold the paraphrases' tensors


def read_pair(example: Any) -> tuple[str, str]:
    """Return the source and the target of one example."""
    if not (isinstance(example, Mapping) and "source" in example and "target" in example):
        raise UserError('each example needs the keys "source" and "target"; rename the columns')
    for key in ("source", "target"):
        if not isinstance(example[key], str):
            raise UserError(f'"{key}" ({example[key]!r:.60}) must be a string; drop that example')
    return example["source"], example["target"]


def _read_paraphrases(example: Mapping[str, Any]) -> list[str]:
    value: Any = example.get("equivalents")
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    # pandas has NaN for a missing value.
    items = [x for x in (value if is_sequence else [value]) if x is not None and x == x]
    if not all(isinstance(item, str) for item in items):
        raise UserError(f'"equivalents" ({items!r:.60}) must be a string or a list of strings')
    return [str(item) for item in items if item.strip()]


def _validate_languages(tokenizer: Any) -> None:
    codes = get_language_codes(tokenizer)
    if not codes:
        return
    if getattr(tokenizer, "legacy_behaviour", False):
        raise UserError("tokenizer.legacy_behaviour omits the target's code; set it to False")
    for name in ("src_lang", "tgt_lang"):
        if getattr(tokenizer, name) not in codes:
            raise UserError(
                f"tokenizer.{name} ({getattr(tokenizer, name)!r}) must be one of the model's "
                f"language codes, such as {codes[0]!r}; set src_lang and tgt_lang"
            )
    if tokenizer.src_lang == tokenizer.tgt_lang:  # each has a default that is easy to overlook
        logger.warning(f"tokenizer.src_lang and tgt_lang are both {tokenizer.src_lang}; set each")


@dataclass
class RewordingCollator:
    """Collates mappings with a `source`, a `target` and an optional list of `equivalents`."""

    tokenizer: Any
    _: KW_ONLY
    causal: bool  # a decoder-only model reads the prompt and the target as one sequence
    prompt: str = "{source}"
    sampler: Sampler | None = None  # for examples without `equivalents`
    slip_rate: float = DEFAULT_SLIP_RATE
    slips: Sequence[str] = tuple(PERTURBATIONS)
    typed: tuple[str | Path, str | Path] | None = None  # files of typed and of corrected lines
    source_lang: str | None = None  # selects the rules of case

    def __post_init__(self) -> None:
        if "{source}" not in self.prompt:
            raise UserError(f"prompt ({self.prompt!r}) must contain the placeholder {{source}}")
        if not self.slips or not set(self.slips) <= set(PERTURBATIONS):
            raise UserError(f"slips ({self.slips!r}) must be a list of {', '.join(PERTURBATIONS)}")
        _validate_languages(self.tokenizer)
        self._language = get_base_code(self.source_lang)
        self._typing_errors = None if self.typed is None else read_typing_errors(*self.typed)

    @property
    def add_special_tokens(self) -> bool:
        """The tokenizer's argument for a prompt. A chat template may contain the BOS token."""
        return not (self.tokenizer.bos_token and self.prompt.startswith(self.tokenizer.bos_token))

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        sources, targets = map(list, zip(*map(read_pair, examples), strict=True))
        paraphrased = self._encode_pairs(self._sample_paraphrases(examples), targets)
        batch = self._encode_pairs(sources, targets)
        return batch | {PARAPHRASE_PREFIX + key: value for key, value in paraphrased.items()}

    def _sample_paraphrases(self, examples: Sequence[Mapping[str, Any]]) -> list[str]:
        # `Trainer` seeds torch's generator, also in each worker, and restores it on resuming.
        seed = int(torch.randint(2**62, ()))
        rng = Random(seed)
        groups = list(map(_read_paraphrases, examples))
        missing = [index for index, group in enumerate(groups) if not group]
        if self.sampler is not None and missing:
            sources, targets = ([examples[i][key] for i in missing] for key in ("source", "target"))
            output = self.sampler(sources, targets, [1] * len(missing), np.random.default_rng(seed))
            sampled = iter(validate_sampler_output(output, len(missing)))
            groups = [group or next(sampled) for group in groups]
        paraphrases = []
        for example, group in zip(examples, groups, strict=True):
            text = rng.choice(group or [example["source"]])
            if self.slip_rate and (text == example["source"] or rng.random() < self.slip_rate):
                text = perturb_for_training(
                    normalize_text(text), self.slips, rng, self._language, self._typing_errors
                )
            paraphrases.append(text)
        return paraphrases

    def _encode_pairs(self, sources: list[str], targets: list[str]) -> dict[str, Tensor]:
        """Return the model inputs, padded on the right regardless of `tokenizer.padding_side`."""
        tokenizer = self.tokenizer
        prompts = [self.prompt.replace("{source}", source) for source in sources]
        inputs = tokenizer(prompts, add_special_tokens=self.add_special_tokens)["input_ids"]
        if self.causal:
            # Encoded separately, a target has the same tokens after a source and its paraphrase.
            encoded = tokenizer(targets, add_special_tokens=False, split_special_tokens=True)
            completions = [[*ids, tokenizer.eos_token_id] for ids in encoded["input_ids"]]
            pairs = list(zip(inputs, completions, strict=True))
            labels = [[IGNORE_INDEX] * len(prompt) + completion for prompt, completion in pairs]
            inputs = [prompt + completion for prompt, completion in pairs]
        else:
            labels = tokenizer(text_target=targets)["input_ids"]
        pad_id = tokenizer.pad_token_id
        return {
            "input_ids": _pad_rows(inputs, tokenizer.eos_token_id if pad_id is None else pad_id),
            "attention_mask": _pad_rows([[1] * len(ids) for ids in inputs], 0),
            "labels": _pad_rows(labels, IGNORE_INDEX),
        }


def _pad_rows(rows: list[list[int]], padding_value: int) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=padding_value)
