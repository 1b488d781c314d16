"""Compares our word aligner with fast_align (from `make peers`) in error rate and training time.

Usage: python benchmarks/aligner.py DATA_DIRECTORY. Both train in both directions on the same
lowercased text: the gold sentences, then a parallel corpus of the language pair.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from conmt_fast.augmentation.aligner import align_words
from conmt_fast.augmentation.round_trip import encode_words
from conmt_fast.data.readers.lines import read_lines

BENCHMARKS = Path(__file__).parent
BASELINE_PYTHON = BENCHMARKS.parent / "build/peers/bin/python"
EXTRA_CORPORA = {
    "en-fr": ["multi30k/train"],
    "ro-en": ["tatoeba-ro-en/all", "wmt/newstest2016.ro-en"],
}


def load_side(data_directory, pair, language):
    gold = [
        line.lower().split()
        for line in read_lines(data_directory / f"word-alignment/{pair}.{language}")
    ]
    extra = [
        line
        for prefix in EXTRA_CORPORA[pair]
        for line in read_lines(data_directory / f"{prefix}.{language}")
    ]
    return gold + [re.findall(r"\w+|[^\w\s]", line.lower()) for line in extra]


def compute_error_rate(links, gold_lines):
    """Return Och and Ney's alignment error rate, in percent."""
    hits = total = 0
    for predicted, line in zip(links, gold_lines, strict=False):
        gold = [
            (int(i) - 1, int(j) - 1, link_type)
            for i, link_type, j in re.findall(r"(\d+)([-p])(\d+)", line)
        ]
        sure, possible = (
            {(i, j) for i, j, link_type in gold if link_type == "-"},
            {g[:2] for g in gold},
        )
        hits += len(predicted & sure) + len(predicted & possible)
        total += len(predicted) + len(sure)
    return 100 * (1 - hits / total)


def run_conmt_aligner(sides, sentence_count):
    start = time.perf_counter()
    first, second = (encode_words(side)[0] for side in sides)
    forward, backward = align_words(first, second).links, align_words(second, first).links
    seconds = time.perf_counter() - start

    def split_links(links, emitted):
        return [
            list(enumerate(links[a:b])) for a, b in pairwise(emitted.offsets[: sentence_count + 1])
        ]

    forward = [{(i, j) for j, i in row if i >= 0} for row in split_links(forward, second)]
    backward = [{(i, j) for i, j in row if j >= 0} for row in split_links(backward, first)]
    return seconds, list(map(grow_diagonal_final_and, forward, backward))


def grow_diagonal_final_and(forward, backward):
    """Symmetrize two alignments as the baseline does (Koehn et al. 2005)."""
    links, candidates = forward & backward, sorted(forward ^ backward)

    def find_unaligned(link):
        return [all(link[side] != other[side] for other in links) for side in (0, 1)]

    size = -1
    while size != len(links):
        size = len(links)
        for i, j in candidates:
            if any(find_unaligned((i, j))) and any(
                max(abs(i - a), abs(j - b)) == 1 for a, b in links
            ):
                links.add((i, j))
    for link in sorted(forward) + sorted(backward):
        if all(find_unaligned(link)):
            links.add(link)
    return links


def run_fast_align(sides, sentence_count):
    command = [BASELINE_PYTHON, BENCHMARKS / "workers/fast_align.py"]
    output = subprocess.check_output(command, input=json.dumps([sides, sentence_count]), text=True)
    seconds, alignments = json.loads(output)
    return seconds, [set(map(tuple, links)) for links in alignments]


def main(data_directory):
    for pair in EXTRA_CORPORA:
        sides = [load_side(data_directory, pair, language) for language in pair.split("-")]
        gold = list(read_lines(data_directory / f"word-alignment/{pair}.gold"))
        aligners = {"conmt": run_conmt_aligner, "fast_align": run_fast_align}
        rounds = [[align(sides, len(gold)) for align in aligners.values()] for _ in range(3)]
        for name, runs in zip(aligners, zip(*rounds, strict=True), strict=True):
            seconds = statistics.median(run[0] for run in runs)
            rate = compute_error_rate(runs[0][1], gold)
            print(f"{pair} ({len(sides[0]):,} pairs) {name:11} AER {rate:5.1f}  {seconds:5.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
