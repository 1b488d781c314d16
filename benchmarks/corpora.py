"""Writes one corpus in the formats that the implementations read, with one shared vocabulary."""

import json
import random

from conmt_fast.data.readers.corpora import read_pairs
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.runtime.files import write_lines

BYTE_PIECE_COUNT = 256
CORPUS_FILES = {
    "multi30k": [("multi30k/train.de", "multi30k/train.en")],
    "tatoeba": [("tatoeba-de-en/train.de", "tatoeba-de-en/train.en")],
    "wmt": [
        ("wmt/newstest2014.en-de.de", "wmt/newstest2014.en-de.en"),
        ("wmt/newstest2019.wmt.de", "wmt/newstest2019.en"),
    ],
}


def compute_padding_factor(source_lengths, target_lengths):
    """Eole sizes a batch by the longer side of each pair, with its start token."""
    longer_tokens = sum(map(max, source_lengths, target_lengths))
    return (longer_tokens + len(target_lengths)) / sum(target_lengths)


def prepare_corpus(data_directory, name, directory, vocab_size, case_marks=False):
    """Write corpus `name` to `directory`, and return its entries of the workers' JSON argument."""
    pairs = [
        pair
        for files in CORPUS_FILES[name]
        for pair in read_pairs([data_directory / f for f in files])
    ]
    rng = random.Random(0)
    rng.shuffle(pairs)
    sentences = [text for pair in pairs for text in pair]
    tokenizer = SentencePieceTokenizer.train(sentences, vocab_size - BYTE_PIECE_COUNT, case_marks)
    directory.mkdir()
    (directory / "vocab.model").write_bytes(tokenizer.model)
    write_lines(directory / "pieces", map(tokenizer.get_piece, range(len(tokenizer))))

    for split, rows in (("valid", pairs[:4]), ("train", pairs)):
        lengths = []
        for side, texts in zip(("source", "target"), zip(*rows, strict=True), strict=True):
            encoded = [ids[:-1] for ids in tokenizer.encode(list(texts))]
            write_lines(directory / f"{split}.{side}", texts)
            for suffix, format_token in (("pieces", tokenizer.get_piece), ("ids", str)):
                lines = (" ".join(map(format_token, ids)) for ids in encoded)
                write_lines(directory / f"{split}.{side}.{suffix}", lines)
            lengths.append([len(ids) + 1 for ids in encoded])

    # Speed depends only on a paraphrase's length and overlap, so 40% of the words are random.
    words = [word for source, _ in pairs for word in source.split()]

    def generate_paraphrase(source):
        return " ".join(
            rng.choice(words) if rng.random() < 0.4 else word for word in source.split()
        )

    paraphrases = (
        [generate_paraphrase(source), generate_paraphrase(source)] for source, _ in pairs
    )
    write_lines(directory / "equivalents.jsonl", map(json.dumps, paraphrases))
    return {
        "data": str(directory),
        "vocabulary": len(tokenizer),
        "pairs": len(pairs),
        "output_tokens": round(sum(lengths[1]) / len(pairs)),
        "padding_factor": compute_padding_factor(*lengths),
    }
