"""Compares a CTranslate2 export's inference.py with `translate` and with CTranslate2's own call.

    export_speed.py MODEL SOURCE [--lines N] [--rounds N] [the options of `conmt export`]

All run on one thread. The rounds are interleaved, and each figure is the lowest CPU time.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import ctranslate2

from conmt_fast import api, export

BASELINE_BATCH_SIZES = (32, 128)  # in sentences; the fastest counts


def measure_seconds(functions, round_count):
    seconds = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            start = time.process_time()
            function()
            seconds[name].append(time.process_time() - start)
    return {name: min(values) for name, values in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--source-lang")
    parser.add_argument("--target-lang")
    parser.add_argument("--quantization")
    flags = parser.parse_args()
    lines = flags.source.read_text().splitlines()[: flags.lines]
    languages = {"source_lang": flags.source_lang, "target_lang": flags.target_lang}
    options = languages | {"quantization": flags.quantization}
    export_flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value]

    with tempfile.TemporaryDirectory() as directory:
        export.main([flags.model, "--to", "ctranslate2", "--out", directory, *export_flags])
        program = runpy.run_path(f"{directory}/inference.py")["Translator"](intra_threads=1)
        baseline = ctranslate2.Translator(directory, intra_threads=1)
        translations = program.translate(lines)
        for name, model in (("MODEL", flags.model), ("EXPORT", directory)):
            expected = api.load(model, device="cpu", precision="fp32", **languages).translate(lines)
            equal_count = sum(map(str.__eq__, translations, expected))
            print(f"{equal_count:,} of {len(lines):,} lines equal those of `translate {name}`")

        # The baseline's time excludes tokenization, and that of inference.py includes it.
        settings, tokenizer = program.engine.settings, program.engine.tokenizer
        sources = [
            tokenizer.convert_ids_to_tokens(
                [*settings.source_prefix_ids, *ids, *settings.source_suffix_ids]
            )
            for ids in tokenizer(lines, add_special_tokens=False).input_ids
        ]
        prefixes = [tokenizer.convert_ids_to_tokens(settings.decoder_prefix_ids[1:])] * len(lines)
        functions = {"inference.py": lambda: program.translate(lines)}
        for size in BASELINE_BATCH_SIZES:
            functions[f"translate_batch, {size} sentences"] = lambda size=size: (
                baseline.translate_batch(
                    sources, prefixes, beam_size=settings.beam_size, max_batch_size=size
                )
            )
        seconds = measure_seconds(functions, flags.rounds)
    for name, value in seconds.items():
        print(f"{name}: {value:.2f} s")
    program_seconds = seconds.pop("inference.py")
    print(f"relative speed of inference.py: {min(seconds.values()) / program_seconds:.0%}")


if __name__ == "__main__":
    main()
