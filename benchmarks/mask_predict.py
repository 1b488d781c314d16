"""Times a Mask-Predict run against an autoregressive run's beam 5, one sentence at a time."""

import argparse
import time
from itertools import batched
from pathlib import Path

from conmt_fast import api
from conmt_fast.data.readers.lines import read_lines

LENGTHS_AND_ITERATIONS = [(5, 10), (5, 4), (2, 4), (2, 2), (1, 2)]
SENTENCES_PER_ROUND = 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("autoregressive", "mask_predict", "source", "reference"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()

    models = {"beam 5": api.load(args.autoregressive)}
    for lengths, iterations in LENGTHS_AND_ITERATIONS:
        name = f"{lengths} lengths, {iterations} iterations"
        models[name] = api.load(args.mask_predict, beam=lengths, iterations=iterations)
    seconds, outputs = dict.fromkeys(models, 0.0), {name: [] for name in models}
    for chunk in batched(read_lines(args.source), SENTENCES_PER_ROUND):
        for name, model in models.items():
            start = time.perf_counter()
            for sentence in chunk:
                outputs[name] += model.translate([sentence])
            seconds[name] += time.perf_counter() - start

    references = [list(read_lines(args.reference))]
    print("| decoding | ms a sentence | speed-up | `bleu` |\n|---|---|---|---|")
    for name, translations in outputs.items():
        latency = 1000 * seconds[name] / len(translations)
        speedup = seconds["beam 5"] / seconds[name]
        bleu = api.score([translations], references).bleu
        print(f"| {name} | {latency:.2f} | {speedup:.2f} | {bleu:.2f} |")


if __name__ == "__main__":
    main()
