import numpy as np
import pytest
import torch

from conmt_fast.augmentation.aligner import align_words
from conmt_fast.augmentation.round_trip import (
    WordReplacer,
    find_most_similar,
    score_candidate,
    select_candidates,
)
from conmt_fast.data.corpus import PackedSequences
from reference_aligner import train_reference_table


def create_random_bitext(count=60):
    rng = np.random.default_rng(0)
    given = [rng.integers(0, 12, rng.integers(0, 7)).tolist() for _ in range(count)]
    emitted = [[w // 2 for w in words if rng.random() < 0.9] + [rng.integers(9)] for words in given]
    return given, emitted


def to_dense(table, column_count):
    matrix = torch.zeros(len(table.offsets) - 1, column_count, dtype=torch.float64)
    matrix[torch.repeat_interleave(table.offsets.diff()), table.columns] = table.weights.double()
    return matrix


def test_table_matches_dense_em():
    given, emitted = create_random_bitext()
    table = align_words(
        PackedSequences.from_lists(given), PackedSequences.from_lists(emitted)
    ).table
    torch.testing.assert_close(
        to_dense(table, 13), train_reference_table(given, emitted), rtol=1e-3, atol=1e-6
    )


def test_similar_words_match_dense_matmul():
    given, emitted = create_random_bitext()
    source, target = PackedSequences.from_lists(given), PackedSequences.from_lists(emitted)
    forward, backward = (
        to_dense(align_words(source, target).table, 13),
        to_dense(align_words(target, source).table, 10),
    )
    similarity = (backward[:, :9] @ forward[:, :12]).T.fill_diagonal_(0)
    top_ids = find_most_similar(source, target, 2)
    assert top_ids[:, 0].tolist() == similarity.argmax(1).tolist() == [w ^ 1 for w in range(12)]


def test_replacement_follows_rate_and_preserves_punctuation():
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 10, (500, 10))
    sources = [", ".join(f"w{n}{rng.choice(['a', 'b'])}" for n in row) + "!" for row in rows]
    replacer = WordReplacer(sources, [" ".join(f"e{n}" for n in row) for row in rows], limit=1)
    for source in sources[:20]:
        old, new = source.split(", "), replacer.replace_words(source, 0.2, rng).split(", ")
        changes = [(a, b) for a, b in zip(old, new, strict=True) if a != b]
        assert len(changes) == 2
        assert all(a[:2] == b[:2] and a[3:] == b[3:] for a, b in changes)
    assert replacer.replace_words("never seen", 0.9, rng) == "never seen"


def test_selection_prefers_reordered_candidates():
    target = "we left early today"
    candidates = [target, "today we left early", "cats sleep", "we left late today", target]
    assert [score_candidate(c, target) for c in candidates] == pytest.approx([0, 2, 0, 0.75, 0])
    assert select_candidates(candidates, target, 2) == ["today we left early", "we left late today"]
    assert select_candidates([target] * 4, target, 2) == [target] * 2
