"""The encoded corpora in a data directory, and their weights for training."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from conmt_fast.config.options import MixingOptions
from conmt_fast.data.corpus import ParallelCorpus, compute_offsets, map_int32
from conmt_fast.data.mixture import WeightedCorpus, compute_sampling_weights
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.tokenizers.base import Tokenizer
from conmt_fast.runtime.checksums import MANIFEST_SUFFIX, verify_manifest
from conmt_fast.runtime.errors import CorruptFileError, UserError

type Corpora = list[WeightedCorpus]


class EncodedDataset:
    """`train_lines` and `valid_lines` are the input line counts of each corpus."""

    def __init__(
        self, directory: Path, train_lines: list[int], valid_lines: list[int], tokenizer: Tokenizer
    ) -> None:
        for manifest in directory.glob(f"*{MANIFEST_SUFFIX}"):
            verify_manifest(manifest)
        self.directory = directory
        self.tokenizer = tokenizer
        valid_lines = valid_lines or train_lines
        self.line_count = sum(train_lines)
        self.corpus_count = len(train_lines)
        self.train, self.pair_lines = self._load_split("train", self.line_count)
        self.valid, valid_pair_lines = self._load_split("valid", sum(valid_lines))
        # The index of each corpus's first pair, followed by the pair count.
        self.train_bounds = self.pair_lines.searchsorted(compute_offsets(np.array(train_lines)))
        self._valid_bounds = valid_pair_lines.searchsorted(compute_offsets(np.array(valid_lines)))

    def _load_split(self, split: str, line_count: int) -> tuple[ParallelCorpus, np.ndarray]:
        """Return the pairs, and the input line index of each."""
        corpus = ParallelCorpus.load(self.directory / split)
        corpus.source.validate_ids(self.directory / f"{split}.source", len(self.tokenizer))
        corpus.target.validate_ids(self.directory / f"{split}.target", len(self.tokenizer))
        path = self.directory / f"{split}.lines"
        lines = map_int32(path)
        # Validation pairs inherited from --init all have the first line index of their corpus.
        is_sorted = (np.diff(lines) >= (1 if split == "train" else 0)).all()
        is_in_range = lines.min(initial=0) >= 0 and lines.max(initial=0) < line_count
        if len(lines) != len(corpus.source) or not is_sorted or not is_in_range:
            raise CorruptFileError(path)
        return corpus, lines

    def get_reverse_tag(self, corpus_index: int) -> tuple[int, ...]:
        """Return the prefix that selects this corpus's source language in the reverse model."""
        # No text starts with EOS, so a tag needs no dedicated piece.
        tag = self.tokenizer.eos_id, len(self.tokenizer) - 1 - corpus_index
        return tag if self.corpus_count > 1 else ()

    def get_train_corpora(self, pairs: ParallelCorpus, options: MixingOptions) -> Corpora:
        """Split `pairs` by corpus, with the weights of `options.sampling`."""
        temperatures = {"proportional": 1, "uniform": np.inf, "temperature": options.temperature}
        sizes = np.diff(self.train_bounds).tolist()
        repeats = compute_sampling_weights(sizes, temperatures[options.sampling])
        views = (pairs.view(*span) for span in pairwise(self.train_bounds))
        return list(map(WeightedCorpus, views, repeats))

    def get_valid_corpora(self) -> Corpora:
        return [WeightedCorpus(self.valid.view(*span)) for span in pairwise(self._valid_bounds)]

    def reverse_corpora(self, corpora: Corpora, keep_unknown: bool) -> Corpora:
        """Swap the sides. Unless `keep_unknown`, drop pairs whose new target contains `unk_id`."""
        reversed_corpora = []
        for index, (corpus, repeats, _) in enumerate(corpora):
            pairs = corpus.swap_sides() if keep_unknown else self._drop_unknown(corpus.swap_sides())
            reversed_corpora.append(WeightedCorpus(pairs, repeats, self.get_reverse_tag(index)))
        return reversed_corpora

    def _drop_unknown(self, corpus: ParallelCorpus) -> ParallelCorpus:
        """Drop the pairs whose target contains `unk_id`, unless all do."""
        token_indices = np.flatnonzero(corpus.target.ids == self.tokenizer.unk_id)
        dropped = np.unique(corpus.target.offsets.searchsorted(token_indices, "right") - 1)
        if len(dropped) in (0, len(corpus.target)):
            return corpus
        kept = np.delete(np.arange(len(corpus.target)), dropped)
        return ParallelCorpus(corpus.source[kept], corpus.target[kept])

    def add_synthetic(
        self, real: Corpora, synthetic: ParallelCorpus, options: MixingOptions
    ) -> Corpora:
        tag = (self.tokenizer.eos_id,) if options.tag_synthetic else ()
        upsampled = (corpus._replace(repeats=corpus.repeats * options.upsample) for corpus in real)
        return [*upsampled, WeightedCorpus(synthetic, 1.0, tag)]

    def read_typed_pairs(self) -> list[list[str]]:
        """Return the lines of --typed, each as typed and as corrected."""
        return [line.split("\t") for line in read_lines(self.directory / "typed.tsv")]

    def read_validation_text(self) -> list[tuple[list[list[str]], list[str]]]:
        """Return the source variants and the references of each corpus."""
        path = self.directory / "valid.tsv"
        try:
            rows = [line.split("\t") for line in read_lines(path)]
        except (UserError, FileNotFoundError):
            raise CorruptFileError(path) from None
        groups = [[row for row in rows if row[2:] == [str(i)]] for i in range(self.corpus_count)]
        if len(rows) < len(self.valid.source) or sum(map(len, groups)) < len(rows):
            raise CorruptFileError(path)
        return [([[row[0] for row in group]], [row[1] for row in group]) for group in groups]
