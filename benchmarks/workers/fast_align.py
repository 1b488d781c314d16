"""aligner.py's baseline, run in a separate environment: its wheels end at Python 3.11.

stdin holds the JSON `[sides, sentence_count]`. stdout gets the training time in seconds, and the
links of the first `sentence_count` pairs.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import systran_align

sides, sentence_count = json.load(sys.stdin)
with tempfile.TemporaryDirectory() as directory:
    text, *tables = (f"{directory}/{name}" for name in ("text", "forward", "backward"))
    lines = (f"{' '.join(a)} ||| {' '.join(b)}\n" for a, b in zip(*sides, strict=True))
    Path(text).write_text("".join(lines))
    start = time.perf_counter()
    systran_align.generate_alignment_probabilities(
        text, *tables, favor_diagonal=True, optimize_tension=True, variational_bayes=True
    )
    seconds = time.perf_counter() - start
    results = systran_align.Aligner(*tables).align_batch(*(side[:sentence_count] for side in sides))
json.dump([seconds, [result["alignments"] for result in results]], sys.stdout)
