"""Translates with the exported model in this file's directory, as `conmt translate` does.

    python inference.py < source.txt > translation.txt

    from inference import Translator
    translations = Translator().translate(["Wie geht es dir?"])

conmt-fast copies this file into each export, so it must not import from conmt_fast.
"""

import argparse
import importlib
import importlib.util
import json
import logging
import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

DIRECTORY = Path(__file__).absolute().parent  # not resolved, since the hub's cache holds symlinks
SETTINGS_FILE = "inference.json"
TEXT_DIRECTORY = "text"

_BATCH_TOKENS = 8192  # source tokens times the beam size
_MIN_BATCHED_LENGTH = 16  # a shorter source counts as this long, which bounds the logits' memory
_LOOKAHEAD = 4  # the search stops if no hypothesis could win within this many more tokens
# CTranslate2 stops after this many finished hypotheses times the beam size, whatever their scores.
# Its default of 1 often misses a longer and better one, and each increase adds decoding steps.
_FINISHED_PER_BEAM = 1.2

logger = logging.getLogger(__name__)

type Hypothesis = tuple[float, list[int]]  # the score, and the ids without EOS


class Settings(NamedTuple):
    library: str  # "transformers" or "ctranslate2"
    source_lang: str | None
    target_lang: str | None
    beam_size: int
    length_penalty: float
    max_length_ratio: int  # a target has up to this ratio * source length + max_length_offset ids
    max_length_offset: int
    max_source_length: int
    max_target_length: int  # including EOS
    source_prefix_ids: list[int]  # a language code or a task
    source_suffix_ids: list[int]
    decoder_prefix_ids: list[int]  # the start token, and any target language code
    suppressed_ids: list[int]
    unknown_ids: list[int]  # a character whose encoding has one of these cannot be read
    escapes_special_tokens: bool  # whether the tokenizer would encode the text `</s>` as EOS
    text_config: dict[str, Any]

    @classmethod
    def read(cls, directory: Path) -> Self:
        return cls(**json.loads((directory / SETTINGS_FILE).read_bytes()))


def list_tokens(tokenizer: Any, vocab_size: int = 0) -> list[str]:
    """Return the token of each id below `vocab_size`, or of each id of `tokenizer`."""
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    # M2M-100's tokenizer may store its language codes outside its vocabulary.
    tokens |= getattr(tokenizer, "id_to_lang_token", {})
    return [tokens.get(i, f"<no token {i}>") for i in range(vocab_size or max(tokens) + 1)]


def _import_text_module(name: str) -> Any:
    """Import from this export's text package, whatever `sys.path` and other exports hold."""
    package = f"_text_layer_{abs(hash(DIRECTORY))}"
    if package not in sys.modules:
        path = DIRECTORY / TEXT_DIRECTORY / "__init__.py"
        spec: Any = importlib.util.spec_from_file_location(package, path)
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{package}.{name}")


class _Engine(ABC):
    """Implements the text layer's `Engine` with a Transformers tokenizer."""

    def __init__(self, settings: Settings, tokenizer: Any) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self._counted_ids: dict[str, list[int]] = {}  # so that a text is tokenized only once
        alternatives = "|".join(map(re.escape, self.tokenizer.all_special_tokens))
        self._special_start = re.compile(f"(?={alternatives})(.)")

    @abstractmethod
    def search_ids(self, sources: list[list[int]], count: int) -> list[list[Hypothesis]]:
        """Return up to `count` hypotheses of each source, best first."""

    def get_max_length(self, source: list[int]) -> int:
        """Return the maximum length of a translation, including EOS."""
        length = self.settings.max_length_ratio * len(source) + self.settings.max_length_offset
        return min(length, self.settings.max_target_length)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if self.settings.escapes_special_tokens:
            texts = [self._special_start.sub(r"\1 ", text) for text in texts]
        flags = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **flags)["input_ids"]

    def _decode(self, targets: list[list[int]]) -> list[str]:
        if self.tokenizer.is_fast:  # `batch_decode` would inspect every id in Python
            return self.tokenizer.backend_tokenizer.decode_batch(targets, skip_special_tokens=True)
        flags = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [str(self.tokenizer.decode(ids, **flags)) for ids in targets]

    def count_tokens(self, texts: list[str]) -> list[int]:
        encoded = self._tokenize(texts)
        self._counted_ids = dict(zip(texts, encoded, strict=True))
        return list(map(len, encoded))

    def find_unknown_characters(self, characters: list[str]) -> list[str]:
        unknown_ids = set(self.settings.unknown_ids)
        pairs = zip(characters, self._tokenize(characters), strict=True)
        return [character for character, ids in pairs if unknown_ids.intersection(ids)]

    def generate_candidates(self, texts: list[str], count: int) -> list[list[tuple]]:
        prefix, suffix = self.settings.source_prefix_ids, self.settings.source_suffix_ids
        encoded, self._counted_ids = self._counted_ids, {}
        if missing := [text for text in texts if text not in encoded]:
            encoded.update(zip(missing, self._tokenize(missing), strict=True))
        # A retry's masks can make a text of the maximum length a few tokens longer.
        size = self.settings.max_source_length - len(prefix) - len(suffix)
        sources = [[*prefix, *encoded[text][:size], *suffix] for text in texts]
        results = self.search_ids(sources, min(count, self.settings.beam_size))
        targets = [ids for hypotheses in results for _, ids in hypotheses]
        decoded = iter(self._decode(targets))
        unk_id = self.tokenizer.unk_token_id
        return [
            [
                (next(decoded), score, len(ids) + 1 >= limit, unk_id in ids)
                for score, ids in hypotheses
            ]
            for limit, hypotheses in zip(map(self.get_max_length, sources), results, strict=True)
        ]


class CTranslate2Engine(_Engine):
    def __init__(
        self, directory: Path, settings: Settings, tokenizer: Any, device: str, **options: Any
    ) -> None:
        import ctranslate2

        super().__init__(settings, tokenizer)
        self.model = ctranslate2.Translator(str(directory), device, **options)
        self._tokens = list_tokens(tokenizer)
        self._ids = {token: index for index, token in enumerate(self._tokens)}
        # A model with no start token of its own takes that from the target prefix.
        config = json.loads((directory / "config.json").read_bytes())
        start = 0 if config.get("decoder_start_token") is None else 1
        self._target_prefix = [self._tokens[i] for i in settings.decoder_prefix_ids[start:]]

    def search_ids(self, sources: list[list[int]], count: int) -> list[list[Hypothesis]]:
        # One call has one length limit, so a source that exceeds its own is searched again.
        limits = list(map(self.get_max_length, sources))
        results = self._search_with_limit(sources, count, max(limits))
        overlong = [
            index
            for index, hypotheses in enumerate(results)
            if any(len(ids) >= limits[index] for _, ids in hypotheses)
        ]
        for limit, group in groupby(sorted(overlong, key=limits.__getitem__), limits.__getitem__):
            indices = list(group)
            repeated = self._search_with_limit([sources[i] for i in indices], count, limit)
            for index, hypotheses in zip(indices, repeated, strict=True):
                results[index] = hypotheses
        return results

    def _search_with_limit(
        self, sources: list[list[int]], count: int, max_length: int
    ) -> list[list[Hypothesis]]:
        beam_size, penalty = self.settings.beam_size, self.settings.length_penalty
        code_count = len(self.settings.decoder_prefix_ids) - 1
        finished_count = round(_FINISHED_PER_BEAM * beam_size) + count - 1
        results = self.model.translate_batch(
            [[self._tokens[index] for index in source] for source in sources],
            target_prefix=[self._target_prefix] * len(sources) if self._target_prefix else None,
            suppress_sequences=[[self._tokens[index]] for index in self.settings.suppressed_ids],
            max_batch_size=max(_BATCH_TOKENS // beam_size, 1),
            batch_type="tokens",
            beam_size=beam_size,
            patience=finished_count / beam_size,
            num_hypotheses=finished_count if code_count else count,
            length_penalty=penalty,
            max_input_length=0,
            min_decoding_length=code_count + 1,
            max_decoding_length=code_count + max_length - 1,
            return_scores=True,
        )
        unk_id = self.tokenizer.unk_token_id

        def convert_hypothesis(score: float, tokens: list[str]) -> Hypothesis:
            """CTranslate2 counts a language code in the length by which it divides the score."""
            ids = [self._ids.get(token, unk_id) for token in tokens[code_count:]]
            return score * (1 + code_count / (len(ids) + 1)) ** penalty, ids

        return [
            sorted(map(convert_hypothesis, result.scores, result.hypotheses), reverse=True)[:count]
            for result in results
        ]


class _TransformersEngine(_Engine):
    """Has conmt-fast's beam search, since that of `generate` scores and stops by other rules."""

    def __init__(
        self, directory: Path, settings: Settings, tokenizer: Any, device: str, **options: Any
    ) -> None:
        from transformers import AutoModelForSeq2SeqLM

        super().__init__(settings, tokenizer)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(directory, **options).to(device)

    def _batch_by_length(self, sources: list[list[int]]) -> Iterator[list[int]]:
        indices: list[int] = []
        for index in sorted(range(len(sources)), key=lambda index: len(sources[index])):
            length = max(len(sources[index]), _MIN_BATCHED_LENGTH)
            if len(indices) * length * self.settings.beam_size > _BATCH_TOKENS:
                yield indices
                indices = []
            indices.append(index)
        yield indices

    def search_ids(self, sources: list[list[int]], count: int) -> list[list[Hypothesis]]:
        import torch

        results: dict[int, Any] = {}
        with torch.inference_mode(), self.model.device:
            for indices in self._batch_by_length(sources):
                hypotheses = self._search_batch([sources[index] for index in indices], count)
                results.update(zip(indices, hypotheses, strict=True))
        return [results[index] for index in range(len(sources))]

    def _search_batch(self, sources: list[list[int]], count: int) -> list[list[Hypothesis]]:
        import torch

        settings, eos_id = self.settings, self.tokenizer.eos_token_id
        beam, penalty = settings.beam_size, settings.length_penalty
        sequences = list(map(torch.tensor, sources))
        input_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        mask = torch.arange(input_ids.shape[1]) < torch.tensor(list(map(len, sources)))[:, None]
        states = self.model.get_encoder()(input_ids=input_ids, attention_mask=mask)[0]
        prefix_length = len(settings.decoder_prefix_ids)
        banned_ids = torch.tensor([*settings.suppressed_ids, eos_id])

        # Each tensor has a row for each hypothesis of the `active` sources: at first, just one.
        limits = list(map(self.get_max_length, sources))
        active = list(range(len(sources)))
        history = torch.tensor([settings.decoder_prefix_ids] * len(sources))
        scores = torch.zeros(len(sources), 1)
        finished: list[list[Hypothesis]] = [[] for _ in sources]
        cache = None
        for length in range(1, max(limits) + 1):
            output = self.model(
                encoder_outputs=(states,),
                attention_mask=mask,
                decoder_input_ids=history if cache is None else history[:, -1:],
                cache=cache,
                use_cache=True,
            )
            log_probs = output.logits[:, -1].float().log_softmax(-1).unflatten(0, scores.shape)
            log_probs += scores[:, :, None]
            eos_scores = log_probs[:, :, eos_id].clone()
            scores, choices = log_probs.index_fill_(2, banned_ids, -math.inf).flatten(1).topk(beam)
            width, vocab_size = log_probs.shape[1:]

            # A hypothesis finishes if its EOS ranks within the beam, or at its maximum length.
            if length > 1:
                cutoff = torch.cat([scores, eos_scores], 1).topk(beam).values[:, -1:]
                is_at_limit = torch.tensor([limits[index] == length for index in active])
                is_finished = (eos_scores >= cutoff) | is_at_limit[:, None]
                for row, column in is_finished.nonzero().tolist():
                    score = eos_scores[row, column].item() / length**penalty
                    ids = history[row * width + column, prefix_length:].tolist()
                    ranked = sorted([*finished[active[row]], (score, ids)], key=lambda x: -x[0])
                    finished[active[row]] = ranked[:count]

            kept = []
            for row, (index, score) in enumerate(zip(active, scores[:, 0].tolist(), strict=True)):
                bound = score / min(length + _LOOKAHEAD, limits[index]) ** penalty
                is_full = len(finished[index]) == count
                can_improve = not is_full or (beam > 1 and bound > finished[index][-1][0])
                if can_improve and length < limits[index]:
                    kept.append(row)
            if not kept:
                break
            active, scores, choices = [active[row] for row in kept], scores[kept], choices[kept]
            parents = (torch.tensor(kept)[:, None] * width + choices // vocab_size).flatten()
            history = torch.cat([history[parents], (choices % vocab_size).view(-1, 1)], 1)
            states, mask, cache = states[parents], mask[parents], output.cache
            cache.reorder_cache(parents)
        return finished


_ENGINES = {"transformers": _TransformersEngine, "ctranslate2": CTranslate2Engine}


class Translator:
    """`options` go to `ctranslate2.Translator`, or to Transformers' `from_pretrained`."""

    def __init__(self, beam: int | None = None, device: str = "cpu", **options: Any) -> None:
        from transformers import AutoTokenizer

        settings = Settings.read(DIRECTORY)
        if beam is not None:
            if beam < 1:
                raise ValueError(f"beam ({beam}) must be at least 1")
            settings = settings._replace(beam_size=beam)
        tokenizer = AutoTokenizer.from_pretrained(DIRECTORY)
        self.engine = _ENGINES[settings.library](DIRECTORY, settings, tokenizer, device, **options)
        self._layer_module = _import_text_module("layer")
        self._config = self._layer_module.TextConfig.from_dict(settings.text_config)
        self._checker = self._config.create_checker()

    def translate(self, lines: Iterable[str]) -> list[str]:
        """Return the translation of each line, and log the faults that remain in them."""
        if isinstance(lines, str):
            raise TypeError("lines must be a list of strings; pass one string as [line]")
        return [translation for chunk in self.translate_chunks(lines) for translation in chunk]

    def translate_chunks(self, lines: Iterable[str], size: int = 0) -> Iterator[list[str]]:
        """Yield the translations of `size` lines at a time, or of as many as fill the batches."""
        layer = self._layer_module.TextLayer(self.engine, self._config, self._checker)
        for chunk in batched(lines, size or self._layer_module.CHUNK_LINES):
            results = layer.translate(chunk)
            for warning in layer.pop_warnings():
                logger.warning(warning)
            yield [n_best[0].text for n_best in results]


def _read_stdin() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, start=1):
        try:
            yield line.decode("utf-8-sig" if number == 1 else "utf-8").rstrip("\r\n")
        except UnicodeDecodeError:
            sys.exit(f"error: stdin, line {number}: not UTF-8; convert the file to UTF-8")


def main() -> None:
    parser = argparse.ArgumentParser(description="Translates the lines of stdin to stdout.")
    parser.add_argument("--beam", type=int, help="Keep this many hypotheses; 1 is greedy.")
    parser.add_argument("--device", default="cpu", help="Run on this device, such as cuda.")
    flags = parser.parse_args()
    if flags.beam is not None and flags.beam < 1:
        parser.error(f"--beam ({flags.beam}) must be at least 1")
    translator = Translator(flags.beam, flags.device)
    for translations in translator.translate_chunks(_read_stdin(), 1 if sys.stdin.isatty() else 0):
        text = "".join(f"{translation}\n" for translation in translations)
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
