"""Time and memory from raw text to the first step, and of the aligner, on generated corpora.

Usage: python benchmarks/scale.py DIRECTORY [--pairs 450000 4500000]

Sentences have 24 words on average. Words follow Zipf's law over 800,000 types on each side, and a
target is its source translated word for word, with a fifth of the words replaced.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

TYPE_COUNT, CHUNK_SIZE = 800_000, 50_000
ALIGN_SCRIPT = """
import sys
from pathlib import Path
from conmt_fast.augmentation.round_trip import WordReplacer
from conmt_fast.data.corpus import ParallelCorpus
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
run = Path(sys.argv[1])
tokenizer = SentencePieceTokenizer.load(run / "vocab.model")
WordReplacer.from_corpus(ParallelCorpus.load(run / "data/train"), tokenizer, 100)
"""


def generate_lexicon(rng, vowels):
    """Return words made of syllables, so that BPE finds subwords. Frequent words are shorter."""
    onsets = [*"bdfghklmnprstvwz", "st", "sch", "tr", "br", "pl"]
    syllables = np.array(
        [a + b + c for a in onsets for b in vowels for c in ["", "n", "r", "t"]], object
    )
    weights = 1 / np.arange(3, len(syllables) + 3)
    word_syllables = rng.choice(
        rng.permutation(syllables), (TYPE_COUNT, 4), p=weights / weights.sum()
    )
    sizes = np.searchsorted([150, 8000, 200_000], np.arange(TYPE_COUNT)) + 1
    return np.array(
        ["".join(row[:size]) for row, size in zip(word_syllables, sizes, strict=True)], object
    )


def generate_corpus(paths, pair_count):
    rng = np.random.default_rng(0)
    lexicons = generate_lexicon(rng, "aeiouäü"), generate_lexicon(rng, "aeiouy")
    cumulative = np.cumsum(np.arange(3, TYPE_COUNT + 3) ** -1.15)
    with paths[0].open("w") as source, paths[1].open("w") as target:
        for start in range(0, pair_count, CHUNK_SIZE):
            lengths = (
                rng.gamma(3, 7, min(CHUNK_SIZE, pair_count - start)).astype(int).clip(max=96) + 4
            )
            ends = lengths.cumsum()
            ids = cumulative.searchsorted(rng.uniform(0, cumulative[-1], ends[-1]))
            target_ids = np.where(rng.random(len(ids)) < 0.2, np.roll(ids, 999), ids)
            for file, lexicon, side_ids in zip(
                (source, target), lexicons, (ids, target_ids), strict=True
            ):
                words = lexicon[side_ids].tolist()
                spans = zip((ends - lengths).tolist(), ends.tolist(), strict=True)
                file.writelines(" ".join(words[a:b]) + ".\n" for a, b in spans)


def measure_process(arguments, should_stop=lambda: False):
    """Run Python, and format its wall time and peak resident memory, including mapped files."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    while not (status := os.wait4(process.pid, os.WNOHANG))[0]:
        if should_stop():
            os.kill(process.pid, 9)
        time.sleep(0.05)
    assert should_stop() or status[1] == 0
    return f"{time.perf_counter() - start:.0f} s, {status[2].ru_maxrss / 1e6:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    parser.add_argument("--generate-only", action="store_true")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    for pair_count in args.pairs:
        paths = [args.directory / f"{pair_count}.{side}" for side in ("de", "en")]
        run = args.directory / f"run-{pair_count}"
        if args.generate_only:
            generate_corpus(paths, pair_count)
            continue
        if not paths[1].exists():  # in a subprocess, so that the others do not inherit its memory
            measure_process([__file__, args.directory, "--pairs", pair_count, "--generate-only"])
        shutil.rmtree(run, ignore_errors=True)
        metrics = run / "metrics.jsonl"
        first_step = measure_process(
            ["-m", "conmt_fast.train", "--train", *paths, "--out", run, "--log-every", 1],
            lambda metrics=metrics: metrics.exists() and metrics.stat().st_size > 0,
        )
        print(f"{pair_count:,} pairs: first step after {first_step}", flush=True)
        aligner = measure_process(["-c", ALIGN_SCRIPT, run])
        print(f"{pair_count:,} pairs: aligner {aligner}", flush=True)


if __name__ == "__main__":
    main()
