"""Measures the text layer with a model, and its checker on human translations.

    text_layer.py DATA [MODEL --source-lang de --target-lang en] [--lines N] [--only SECTION ...]

DATA is the directory of corpora that docs/development.md describes. MODEL translates between German
and English, and runs on the CPU. Times are CPU times.
"""

import argparse
import time
from collections import Counter
from itertools import batched
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import sacrebleu
from babel.numbers import format_decimal

from conmt_fast import api
from conmt_fast.data.readers.columns import Languages
from conmt_fast.inference.text_config import create_text_config
from conmt_fast.text.faults import FaultKind
from conmt_fast.text.protected_spans import find_spans

LITERALS = {
    "placeholders": [
        *("%s", "%d", "%lu", "%.2f", "%-10s", "%@", "%1$s", "%{name}", "${x}", "{0}", "{name}"),
        *("{user.name}", "{{ name }}", "{n, plural, one {# a} other {# b}}"),
    ],
    "URLs": [
        *("https://de.wikipedia.org/wiki/Köln", "www.example.com/a?b=1", "https://x.io/8f3KQ"),
        *("jürgen@müller.de", "XY0455550912"),
    ],
    "emoji": ["😀", "👍🏽", "🇩🇪", "❤️", "👨‍👩‍👧"],
}
TAGS = [("<b>", "</b>"), ("<i>", "</i>"), ('<a href="/x">', "</a>")]
FALLBACKS = {FaultKind.INSERTED, FaultKind.APPENDED}
REFERENCES = [  # the source file, the target file, and their languages
    ("tatoeba-de-en/train.de", "tatoeba-de-en/train.en", "de", "en"),
    ("wmt/newstest2014.en-de.en", "wmt/newstest2014.en-de.de", "en", "de"),
    ("wmt/newstest2019.en", "wmt/newstest2019.wmt.de", "en", "de"),
    ("wmt/newstest2016.ro-en.ro", "wmt/newstest2016.ro-en.en", "ro", "en"),
    ("wmt/newstest2017.zh-en.zh", "wmt/newstest2017.zh-en.en", "zh", "en"),
]


def read_lines(path):
    return path.read_bytes().decode().removesuffix("\n").split("\n")


def sample_number(rng, language):
    decimal = format_decimal(rng.randrange(100, 10_000) / 100, locale=language)
    grouped = format_decimal(rng.randrange(1000, 100_000), locale=language)
    clock = f"{rng.randrange(24)}:{rng.randrange(10, 60)}"
    integers = [rng.randrange(25), rng.randrange(10**5), -rng.randrange(1, 50)]
    return rng.choice([decimal, grouped, clock, f"{rng.randrange(500)} €", *map(str, integers)])


def add_spans(sentence, kind, rng, language):
    """Tag a phrase, or put one to three spans between words or in their stead."""
    words = sentence[:-1].split()
    if kind == "tags":
        first = rng.randrange(len(words))
        last = min(first + rng.choice([0, 0, 1, 2]), len(words) - 1)
        opening, closing = rng.choice(TAGS)
        words[first] = opening + words[first]
        words[last] += closing
    for _ in range(rng.choice([1, 1, 2, 3]) * (kind != "tags")):
        span = sample_number(rng, language) if kind == "numbers" else rng.choice(LITERALS[kind])
        index = rng.randrange(len(words) + 1)
        words[index : index + (rng.random() < 0.4 and len(words) > 3)] = [span]
    return " ".join(words) + sentence[-1]


def list_elements(line):
    try:
        root = ElementTree.fromstring(f"<line>{line.replace('&', '')}</line>")
    except ElementTree.ParseError:
        return None
    return [(element.tag, element.attrib, bool(element.text)) for element in root]


def is_intact(kind, source, translation, checker):
    """Only the numbers are judged by the layer's own checker."""
    if kind == "tags":
        return list_elements(source) == list_elements(translation)
    if kind == "numbers":
        return not checker.check(checker.parse_source(source), translation).lost
    return all(source.count(text) == translation.count(text) for text in LITERALS[kind])


def measure_spans(translator, sources, references, flags):
    rng = Random(flags.seed)
    for kind in [*LITERALS, "numbers", "tags"]:
        sample = rng.sample(sources, len(sources))
        lines = [add_spans(line, kind, rng, flags.source_lang) for line in sample]
        faults, counts = {}, Counter()
        translations = translator.translate_quietly(lines, faults)
        for line, translation in zip(lines, translations, strict=True):
            counts["intact"] += is_intact(kind, line, translation, translator.checker)
            if any(fault.kind in FALLBACKS for fault in faults.get(line, ())):
                counts["fallback"] += 1
                print(f"  fallback: {line} -> {translation}")
        print(f"{kind}: of {len(lines)} lines, {counts['intact']} have every span intact, ", end="")
        print(f"and {counts['fallback']} needed a fallback")


def compute_bleu(translations, references):
    return sacrebleu.corpus_bleu(translations, [references]).score


def measure_paragraphs(translator, sources, references, flags):
    def join_lines(lines):
        return [" ".join(group) for group in batched(lines, 4)]

    sentences = [line.lower() for line in sources]
    separate = join_lines(translator.translate_quietly(sentences))
    joined = translator.translate_quietly(join_lines(sentences))
    scores = [compute_bleu(lines, join_lines(references)) for lines in (joined, separate)]
    print("lower case: {:.2f} BLEU in paragraphs of four, {:.2f} one by one".format(*scores))


def measure_layer_seconds(translator, lines):
    """Return the time in the layer, and the time in the search."""
    search_ids, search_seconds = translator.search_ids, []

    def time_search(*arguments):
        start = time.process_time()
        results = search_ids(*arguments)
        search_seconds.append(time.process_time() - start)
        return results

    translator.search_ids = time_search
    start = time.process_time()
    translator.translate_quietly(lines)
    total_seconds = time.process_time() - start
    del translator.search_ids
    # The later searches are retries, which belong to the layer.
    return total_seconds - search_seconds[0], search_seconds[0]


def measure_bleu(translator, sources, references, flags):
    print(f"clean text: {compute_bleu(translator.translate_quietly(sources), references):.2f} BLEU")


def measure_time(translator, sources, references, flags):
    sources = [line for line in sources if not find_spans(line)]
    layer_seconds, search_seconds = measure_layer_seconds(translator, sources)
    print(f"tokenization and the layer add {layer_seconds / search_seconds:.1%} to the search")
    for line_count in (len(sources) // 10, len(sources)):
        line = " ".join(sources[:line_count])
        seconds = measure_layer_seconds(translator, [line])[0]
        print(f"one line of {len(line):,} characters: {1e6 * seconds / len(line):.1f} µs for each")


def measure_references(data):
    for source_file, target_file, *languages in REFERENCES:
        checker = create_text_config(Languages(*languages)).create_checker()
        count = lost_count = 0
        pairs = zip(read_lines(data / source_file), read_lines(data / target_file), strict=True)
        for source, target in pairs:
            if any(map(str.isdigit, source)):
                verdict = checker.check(checker.parse_source(source), target)
                count += sum(span.kind == "number" for span in verdict.checked)
                lost_count += sum(span.kind == "number" for span in verdict.lost)
        print(f"{source_file}: {lost_count} of {count:,} count as lost, {lost_count / count:.1%}")


SECTIONS = {
    "spans": measure_spans,
    "paragraphs": measure_paragraphs,
    "bleu": measure_bleu,
    "time": measure_time,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--source-lang", default="de")
    parser.add_argument("--target-lang", default="en")
    parser.add_argument("--lines", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    flags = parser.parse_args()
    if flags.model is None:
        return measure_references(flags.data)
    languages = {"source_lang": flags.source_lang, "target_lang": flags.target_lang}
    translator = api.load(flags.model, device="cpu", **languages)._translator
    sides = [read_lines(flags.data / f"tatoeba-de-en/test.{code}") for code in languages.values()]
    translator.translate_quietly(sides[0][-2:])  # the first call loads the locale's data
    for name in flags.only:
        SECTIONS[name](translator, *(lines[: flags.lines] for lines in sides), flags)


if __name__ == "__main__":
    main()
