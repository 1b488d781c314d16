"""The KV cache is sized per sentence, and batches fit a byte budget."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import factories
from conmt_fast.config.options import SearchOptions
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokenizers.base import SpecialTokens
from conmt_fast.generation.generator import assign_cache_slots
from conmt_fast.inference import translator as translator_module
from conmt_fast.inference.translator import Translator

BEAM = 3
TOKEN_BYTES = 2 * 2 * 16 * 4  # layers × (key, value) × hidden_size × fp32


class FakeTokenizer(SimpleNamespace):
    def __len__(self):
        return 14


def create_translator(model):
    special_tokens = SpecialTokens((), (0,))
    tokenizer = FakeTokenizer(
        eos_id=0,
        unk_id=1,
        special_tokens=(special_tokens, special_tokens),
        byte_ids=(),
        get_special_ids=lambda: [0, 1],
    )
    return Translator(model, tokenizer, SearchOptions(beam=BEAM), max_length=256)


def get_cache_bytes(translator):
    buffers = translator.search.workspace._buffers
    return sum(buffers["cache", layer].nbytes for layer in range(2))


@pytest.fixture
def model():
    return factories.create_random_model().eval().requires_grad_(False)


@pytest.fixture
def sources():
    return factories.create_sequences(40, np.random.default_rng(0)) + PackedSequences.from_lists(
        [[*[2, 3, 4] * 60, 0]]
    )


@given(counts=st.lists(st.integers(1, 32), min_size=1, max_size=9), beam=st.integers(1, 4))
def test_each_position_below_the_maximum_length_has_a_distinct_cache_row(counts, beam):
    slots = assign_cache_slots(torch.tensor(counts, dtype=torch.int32), beam, cache_length=32)
    used = [table[:, :count] for table, count in zip(slots, counts, strict=True)]
    assert sorted(torch.cat(used, 1).flatten().tolist()) == list(range(beam * sum(counts)))
    for table, count in zip(slots, counts, strict=True):
        assert (table[:, count:] == table[:, count - 1 : count]).all()


def test_one_long_sentence_does_not_enlarge_the_cache_of_the_others(model, sources):
    translator = create_translator(model)
    translations = translator.translate_ids(sources)
    needed_bytes = BEAM * TOKEN_BYTES * translator.get_max_lengths(sources.lengths).sum()
    assert needed_bytes <= get_cache_bytes(translator) <= 2 * needed_bytes
    unbatched = [
        translator.translate_ids(PackedSequences.from_lists([ids]))[0] for ids in sources.tolist()
    ]
    assert translations == unbatched


def test_batches_are_split_to_fit_the_byte_budget(model, sources, monkeypatch):
    expected = create_translator(model).translate_ids(sources)
    budget = 200_000  # less than the long sentence alone needs
    monkeypatch.setattr(translator_module, "_BATCH_BYTE_BUDGET", budget)
    search = model.search
    batches = []
    model.search = lambda *arguments: batches.append(arguments[1]) or search(*arguments)
    assert create_translator(model).translate_ids(sources) == expected
    sizes = [
        BEAM * TOKEN_BYTES * max_lengths.sum() for max_lengths in batches if len(max_lengths) > 1
    ]
    assert budget / 2 < max(sizes) <= budget


@pytest.mark.parametrize("max_sentences", [0, 1, 7])
def test_running_out_of_memory_halves_the_batch(model, sources, max_sentences):
    expected = create_translator(model).translate_ids(sources)
    search = model.search

    def search_with_limited_memory(encoding, max_lengths, options):
        if len(max_lengths) > max_sentences:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return search(encoding, max_lengths, options)

    model.search = search_with_limited_memory
    if max_sentences:
        assert create_translator(model).translate_ids(sources) == expected
    else:
        with pytest.raises(torch.OutOfMemoryError):
            create_translator(model).translate_ids(sources)
