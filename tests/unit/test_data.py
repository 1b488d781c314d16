import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.mixture import (
    BatchSampler,
    CorpusMixture,
    WeightedCorpus,
    compute_sampling_weights,
    split_by_tokens,
)
from conmt_fast.text.normalization import normalize_text, replace_special_spaces


@given(st.lists(st.lists(st.integers(0, 300_000), max_size=5), max_size=9), st.data())
def test_loaded_sequences_equal_the_appended_lists(tmp_path_factory, lists, data):
    path_prefix = tmp_path_factory.mktemp("corpus") / "side"
    for chunk in (lists[:3], lists[3:]):
        PackedSequences.from_lists(chunk).append_to(path_prefix)
    indices = data.draw(st.lists(st.sampled_from(range(len(lists))))) if lists else []
    sequences = PackedSequences.load(path_prefix)
    assert sequences[np.array(indices, dtype=int)].tolist() == [lists[i] for i in indices]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 50))
def test_split_by_tokens_is_complete_and_balanced(lengths, count):
    lengths = np.array(lengths)
    chunks = split_by_tokens(np.arange(len(lengths)), lengths, count)
    assert np.concatenate(chunks).tolist() == list(range(len(lengths)))
    assert len(chunks) == min(count, len(lengths))
    assert all(0 < lengths[c].sum() <= lengths.sum() / len(chunks) + lengths.max() for c in chunks)


def test_an_epoch_has_each_sentence_once_in_batches_of_similar_lengths():
    lengths = np.random.default_rng(0).integers(5, 60, 5000)
    sentences = PackedSequences(np.zeros(lengths.sum(), int), lengths)
    data = CorpusMixture(WeightedCorpus(ParallelCorpus(sentences, sentences)))
    sampler = BatchSampler(data, 1000, 1, "base")
    steps = sampler.steps_per_epoch
    first, second = ([sampler[step] for step in range(e * steps, (e + 1) * steps)] for e in (0, 1))
    for epoch in (first, second):
        assert sorted(np.concatenate(epoch)) == list(range(5000))
        assert all(abs(lengths[batch].sum() - 1000) <= 70 for batch in epoch)
        assert all(lengths[batch].max() <= 2 * lengths[batch].min() for batch in epoch)
    assert first[0].tolist() != second[0].tolist()
    assert BatchSampler(data, 1000, 1, "base")[steps + 3].tolist() == second[3].tolist()


@given(st.text(st.characters() | st.sampled_from(" \t\xa0\u2581\u200b\ufeff\u3000e\u0301")))
def test_the_normalization_fast_path_matches_the_reference(text):
    composed = unicodedata.normalize("NFC", text)
    assert replace_special_spaces(normalize_text(text)) == " ".join(
        re.sub("[\0-\x1f\x7f-\x9f\u200b\u2581\ufeff]", " ", composed).split()
    )


@pytest.mark.parametrize(
    "temperature, expected_counts", [(1, [900, 100]), (2, [750, 250]), (np.inf, [500, 500])]
)
def test_temperature_determines_the_pair_count_of_each_corpus(temperature, expected_counts):
    sizes = [900, 100]
    texts = [
        PackedSequences.from_lists([[language, n] for n in range(size)])
        for language, size in enumerate(sizes)
    ]
    repeats = compute_sampling_weights(sizes, temperature)
    data = CorpusMixture(
        *(
            WeightedCorpus(ParallelCorpus(t, t), n, (7,) * i)
            for i, (t, n) in enumerate(zip(texts, repeats, strict=True))
        )
    )
    indices = np.sort(data.sample_epoch(np.random.default_rng(0)))
    targets = data.get_targets(indices).tolist()
    assert np.bincount([language for language, _ in targets]).tolist() == expected_counts
    assert data.get_sources(indices).tolist() == [[7] * ids[0] + ids for ids in targets]
    assert np.ptp(np.bincount(indices)[900:]) <= 1
