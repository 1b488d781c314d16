"""A word aligner with the model of fast_align (Dyer, Chahuneau and Smith 2013).

It learns p(emitted word | given word) by EM, with a prior that favors the diagonal and a sparse
Dirichlet prior on the translation table. The E step is in csrc/align.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from conmt_fast.data.corpus import PackedSequences, compute_offsets
from conmt_kernels.extension import native

ITERATION_COUNT = 5
NULL_PROBABILITY = 0.08
DIRICHLET_ALPHA = 0.01
INITIAL_TENSION = 4.0
TENSION_RANGE = (0.1, 14.0)


class CsrMatrix(NamedTuple):
    offsets: Tensor  # int64 [row_count + 1]
    columns: Tensor  # int32
    weights: Tensor | None = None  # fp32

    @classmethod
    def from_sequences(cls, rows: PackedSequences) -> Self:
        return cls(torch.tensor(rows.offsets), torch.tensor(rows.ids, dtype=torch.int32))

    def to_native(self) -> Any:
        """Return a view for the C++ extension, valid for the lifetime of this object."""
        return native.CsrRows(self.offsets, self.columns, len(self.offsets) - 1)


class Alignment(NamedTuple):
    table: CsrMatrix  # p(row | column); the column after the last given word is the null word
    links: np.ndarray  # for each emitted token, the position of its given word, or -1


def count_types(sentences: PackedSequences) -> int:
    return int(sentences.ids.max(initial=0)) + 1


def align_words(given: PackedSequences, emitted: PackedSequences) -> Alignment:
    """Train the model on parallel sentences of word ids, and align them."""
    inputs = list(map(CsrMatrix.from_sequences, (given, emitted, _build_inverted_index(emitted))))
    bitext = native.Bitext(*(matrix.to_native() for matrix in inputs), count_types(given))

    sizes = torch.empty(count_types(emitted), dtype=torch.int64)
    native.list_cooccurrences(bitext, sizes, None, None)
    offsets = torch.from_numpy(compute_offsets(sizes.numpy()))
    table = CsrMatrix(offsets, torch.empty(int(offsets[-1]), dtype=torch.int32))
    native.list_cooccurrences(bitext, None, offsets, table.columns)

    probabilities = torch.ones(len(table.columns))
    counts = torch.empty(len(table.columns))
    distances = torch.empty(len(sizes), 3, dtype=torch.float64)
    links = torch.empty(len(emitted.ids), dtype=torch.int32)
    tension = INITIAL_TENSION
    for iteration in range(ITERATION_COUNT):
        args = (probabilities, counts, distances, links, tension, NULL_PROBABILITY)
        native.run_expectation_step(bitext, table.to_native(), native.ExpectationArgs(*args))
        probabilities = _estimate_probabilities(counts, table.columns)
        if iteration > 0:  # the first posterior equals the prior
            observed, expected, variance = distances.sum(0).tolist()
            newton_step = (expected - observed) / max(variance, 1e-9)
            tension = float(np.clip(tension + newton_step, *TENSION_RANGE))
    return Alignment(table._replace(weights=probabilities), links.numpy())


def _build_inverted_index(sentences: PackedSequences) -> PackedSequences:
    """Return, for each word type, the indices of the sentences that contain it."""
    count = len(sentences)
    keys = sentences.ids.astype(np.int64) * count + np.repeat(np.arange(count), sentences.lengths)
    keys.sort()
    words, indices = np.divmod(keys[np.diff(keys, prepend=-1) != 0], count)
    return PackedSequences(indices, np.bincount(words, minlength=count_types(sentences)))


def _estimate_probabilities(counts: Tensor, given_words: Tensor) -> Tensor:
    """Run the M step of variational Bayes."""
    smoothed = counts + DIRICHLET_ALPHA
    totals = torch.from_numpy(np.bincount(given_words.numpy(), smoothed.numpy())).float()
    log_probabilities = smoothed.digamma_().sub_(totals.digamma().index_select(0, given_words))
    return log_probabilities.clamp_(min=-60).exp_()  # the clamp prevents fp32 underflow
