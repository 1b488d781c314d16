"""The text layer repairs the output of engines that have known faults."""

import ast
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conmt_fast.data.readers.columns import Languages
from conmt_fast.inference.text_config import create_text_config
from conmt_fast.runtime.errors import UserError
from conmt_fast.text import layer
from conmt_fast.text.engine import Candidate
from conmt_fast.text.layer import TextConfig, TextLayer

CONFIG = create_text_config(Languages("de", "en"))
DICTIONARY = {
    **{"das": "the", "haus": "house", "ist": "is", "grün": "green", "hat": "has", "und": "and"},
    **{"дом": "home", "किताब": "book", "كتاب": "volume", "σπίτι": "cottage", "katzen": "cats"},
}
LITERALS = [
    *("%s", "%d", "%.2f", "%@", "{name}", "{0}", "{{ user.name }}", "%{n}", "XY0455550912"),
    *("{n, plural, one {# Haus} other {# Häuser}}", "https://de.wikipedia.org/wiki/Köln"),
    *("jürgen@müller.de", "😀", "👍🏽"),
]
NUMBERS = {"4,50": "4.50", "1.500,5": "1,500.5", "-31": "-31", "8:05": "8:05", "१२५": "१२५"}


def translate_words(text):
    return re.sub(r"[^\s.,\"<>]+", lambda word: DICTIONARY.get(word[0].lower(), word[0]), text)


def corrupt_symbols(text):
    """Like T5, drop braces, `<` and emoji. Also drop separators, signs and accents."""
    return re.sub(r"[{}<%😀👍🏽öü]|(?<=\d)[.,:](?=\d)|-(?=\d)", "", translate_words(text))


def drop_nonwords(text):
    """Copy neither a span nor a mask."""
    return " ".join(DICTIONARY[w] for w in re.split(r"[\s.<>]", text.lower()) if w in DICTIONARY)


class FakeEngine:
    def __init__(self, translate, unknown=""):
        self.translate = translate
        self.unknown = unknown
        self.texts = []

    def count_tokens(self, texts):
        return [len(text.split()) for text in texts]

    def find_unknown_characters(self, characters):
        return [character for character in characters if character in self.unknown]

    def generate_candidates(self, texts, count):
        self.texts += texts
        results = (self.translate(text) for text in texts)
        return [[Candidate(r, 0.0)] if isinstance(r, str) else r[:count] for r in results]


def translate_line(line, translate=translate_words, config=CONFIG):
    text_layer = TextLayer(FakeEngine(translate), config)
    ((translation,),) = text_layer.translate([line])
    return translation.text, text_layer.pop_warnings()


@st.composite
def generate_pair(draw):
    """Return a line with spans and nested tags, and its correct translation."""
    words = [(word, DICTIONARY[word]) for word in DICTIONARY]
    spans = [*((text, text) for text in LITERALS), *NUMBERS.items()]
    phrases = []
    for word in draw(st.lists(st.sampled_from(words), min_size=1, max_size=6, unique=True)):
        source, target = word
        if draw(st.booleans()):
            span = draw(st.sampled_from(spans))
            source, target = f"{source} {span[0]}", f"{target} {span[1]}"
        for opening, closing in [("<b>", "</b>"), ('<a href="/x">', "</a>")]:
            if draw(st.integers(0, 4)) == 0:
                source, target = opening + source + closing, opening + target + closing
        phrases.append((source, target))
    return tuple(" ".join(side) + "." for side in zip(*phrases, strict=True))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(generate_pair())
def test_masks_repair_a_model_that_corrupts_spans(pair):
    assert translate_line(pair[0], corrupt_symbols) == (pair[1], [])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(generate_pair())
def test_spans_survive_a_model_that_copies_nothing(pair):
    source, expected = pair
    translation, warnings = translate_line(source, drop_nonwords)
    ElementTree.fromstring(f"<line>{translation}</line>")
    for text in [*LITERALS, *NUMBERS.values(), "<b>", "</a>"]:
        assert translation.count(text) == expected.count(text)
    if any(text in source for text in LITERALS):
        assert "line 1" in warnings[0]


@pytest.mark.parametrize("line", ["7", "?", "-", "§ 4", "https://a.de/b", "%s", "<b>{n}</b>", ""])
def test_a_line_without_words_is_copied(line):
    assert translate_line(line, lambda _: "What's going?") == (line, [])


@pytest.mark.parametrize(
    "template",
    ["{}\n{}", "  {} \r\n\n\t{}\u00a0", r"{}\n{}", "{} <br> {}", "<p>{}.</p><p><i>{}.</i></p>"],
)
def test_line_breaks_and_edge_spaces_stay(template):
    translation, _ = translate_line(template.format("Das Haus", "Katzen"))
    assert translation == template.format("the house", "cats")


def test_a_correct_translation_is_not_retried():
    engine = FakeEngine(lambda _: "माझ्याकडे १२५ पुस्तके आहेत.")
    text_layer = TextLayer(engine, create_text_config(Languages("en", "mr")))
    assert text_layer.translate(["I have 125 books."])[0][0].text == "माझ्याकडे १२५ पुस्तके आहेत."
    assert engine.texts == ["I have 125 books."]


def test_a_retry_that_drops_the_words_is_rejected():
    source = "Das große Haus hat heute 125 schöne Katzen."

    def translate(text):
        if text == source:
            return "The big house has 126 pretty cats today."
        return " ".join(re.findall(r"\S*\d\S*", text)) + " has"

    assert translate_line(source, translate)[0] == "The big house has 125 pretty cats today."


def test_masks_may_not_reorder_sequential_placeholders():
    def reverse_words(text):
        return " ".join(translate_words(text).split()[::-1])

    assert translate_line("%s hat %d", reverse_words)[0] == "%s has %d"
    assert translate_line("{a} hat {b}", reverse_words) == ("{b} has {a}", [])


@pytest.mark.parametrize(
    "source, outputs, expected",
    [
        (
            "Er hat 23 Hunde.",
            {"Er hat 37 Hunde.": "He has dogs. 37", "Er hat {0} Hunde.": "He has {0} dogs."},
            "He has 23 dogs.",
        ),
        ("%s kommt.", {"%s kommt.": "He is coming. %s", "{0} kommt.": "{0} comes."}, "%s comes."),
        ("%s nach %d", {"{0} nach {1}": "{0} {1}", "X1 nach X2": "X1 to X2"}, "%s to %d"),
        (
            "Morgen kommt %s.",
            {"Morgen kommt Tom.": "Tomorrow he comes.", "Morgen kommt Anna.": "Anna comes soon."},
            "%s comes soon.",
        ),
    ],
)
def test_a_mask_counts_only_as_a_word_of_the_sentence(source, outputs, expected):
    assert translate_line(source, lambda text: outputs.get(text, "It is so.")) == (expected, [])


def test_only_a_model_that_copies_bytes_gets_masks_with_unknown_characters():
    for copies_bytes in (False, True):
        engine = FakeEngine(drop_nonwords, unknown="{}")
        TextLayer(engine, CONFIG._replace(copies_bytes=copies_bytes)).translate(["Haus %s"])
        assert ("Haus {0}" in engine.texts) == copies_bytes


@pytest.mark.parametrize("template", ["😀 {}.", "{}.[1]", "{}! 👍🏽❤️", "<b>😀 {}.[2]</b>"])
def test_emoji_and_footnotes_outside_a_sentence_are_copied(template):
    assert translate_line(template.format("Haus"), lambda text: f"Home{text[-1]}") == (
        template.format("Home"),
        [],
    )


def test_a_loop_is_retried_and_remaining_faults_name_their_lines():
    outputs = {
        "Öffnen": "- " * 20,
        "Öffnen.": "Open.",
        "Lang.": [Candidate("Long and", 0.0, is_truncated=True)],
        "Neu.": [Candidate("nderungen.", 0.0, has_unknown_token=True)],
        "Katzen.": "12 cats.",
    }
    text_layer = TextLayer(FakeEngine(outputs.get), CONFIG)
    assert text_layer.translate(["Öffnen", ""])[0][0].text == "Open"
    text_layer.translate(["Lang.", "Neu.", "Katzen."])
    added, unknown, truncated = text_layer.pop_warnings()
    assert added.endswith("that the source lacks: line 5 (12)")
    assert unknown.endswith("wrote <unk>: line 4")
    assert truncated.endswith("may be truncated: line 3")
    assert text_layer.pop_warnings() == []


@pytest.mark.parametrize(
    "source, output, expected",
    [
        ("Du <i>hast</i> es oft.", "You have it often.", "You <i>have</i> it often."),
        ("Du <i>hast</i> es <b>oft</b> da.", "Yes.", "A b. <i> </i> <b> </b>"),
    ],
)
def test_tags_stay_well_formed_if_no_word_matches_their_phrase(source, output, expected):
    def translate(text):
        return "A <ii> b." if "<" in text else output if text.startswith("Du hast") else "Xq" * 30

    translation, warnings = translate_line(source, translate)
    assert translation == expected
    assert "line 1" in warnings[0]


def test_invalid_bytes_are_omitted_and_logged():
    translation, (warning,) = translate_line("Haus.", lambda _: "House. \ufffd\ufffd")
    assert translation == "House." and "lack a character" in warning
    assert translate_line("Haus \ufffd.") == ("house \ufffd.", [])


def test_n_best_texts_are_distinct():
    candidates = [Candidate(text, -rank) for rank, text in enumerate(["A b", "A  b", "C"])]
    (n_best,) = TextLayer(FakeEngine(lambda _: candidates), CONFIG).translate(["Das"], 3)
    assert n_best == [("A b", 0), ("C", -2)]


def test_an_overlong_sentence_is_never_split_inside_a_span():
    engine = FakeEngine(translate_words)
    text_layer = TextLayer(engine, CONFIG._replace(max_source_tokens=4))
    ((translation,),) = text_layer.translate(["das Haus {{ das Haus }} ist grün und grün"])
    assert translation.text == "the house {{ das Haus }} is green and green"
    assert max(engine.count_tokens(engine.texts)) <= 4


@pytest.mark.parametrize(
    "source, expected",
    [
        ("Das Haus ist grün.", "the villa is green."),
        ("Das HAUS ist <b>grün</b>.", "the villa is <b>green</b>."),
        ("Das grüne Haus hat 4,50 Katzen.", "the Greenhouse 2 has 4.50 cats."),
        ("Das Hausboot ist www.haus.de", "the Hausboot is www.haus.de"),
        ("Haus", "villa"),
    ],
)
def test_a_glossary_decides_its_terms(tmp_path, source, expected):
    path = tmp_path / "terms.csv"
    path.write_text("en,de\nvilla,Haus\nGreenhouse 2,grüne Haus\nIT,IST\n\n")
    config = create_text_config(Languages("de", "en"), str(path))
    stored = TextConfig.from_dict(json.loads(json.dumps(config.to_dict())))
    assert translate_line(source, config=stored) == (expected, [])


@pytest.mark.parametrize(
    "content, message",
    [("Haus\tvilla\nHaus\thome\n", "'villa' and 'home'"), ("Haus\tvilla\nTür\t\n", "'Tür' has no")],
)
def test_an_ambiguous_glossary_raises(tmp_path, content, message):
    (tmp_path / "terms.tsv").write_text(content)
    with pytest.raises(UserError, match=message):
        create_text_config(Languages("de", "en"), str(tmp_path / "terms.tsv"))


def test_the_exported_modules_import_only_each_other():
    for name in layer.MODULE_NAMES:
        tree = ast.parse(Path(layer.__file__).with_stem(name).read_text())
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            assert node.module in layer.MODULE_NAMES if node.level else "conmt" not in node.module
