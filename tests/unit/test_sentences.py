"""Sentence splitting and joining."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conmt_fast.text.normalization import normalize_source, normalize_text
from conmt_fast.text.sentences import needs_space, split_line


@pytest.mark.parametrize(
    "language, marked",
    [
        ("de", "Wo ist Dr. Müller? |Am 3. Mai kam er. |Frag mich. |Geh!"),
        ("de", '"Ich bin da. |Und du?", fragte er. |Gut.'),
        ("de", "Er kam am 3.\xa0Mai. |Sie nicht."),
        ("de", "ich bin müde . |wo ist tom ? |er kommt ."),
        ("en", "Import java.util.List first. |See a.com/x?Y=1 too."),
        ("fr", "Quoi\u202f? |Rien\xa0! |Bon."),
        ("zh", "你好。|“真的吗？”|我是汤姆！"),
        ("ja", "「行く。」と言った。|はい。"),
        ("de", "ich bin müde. |tom ist hier. |wir gehen nach hause."),
        ("de", "frag mich. |dr. müller kommt am 3. mai, z. b. um ca. 8 uhr. |wer? |er! |gut."),
        ("de", "Ich bin müde. |tom ist hier. |er ist 40. |ich nicht."),
        ("de", "Heute ist ihr 40. Geburtstag. |Er ist 40. |Sie kam 1990. |Tom nicht."),
        ("de", "1. Heinrich VIII. kam vom 3. bis 5.10. zum 1. FC Köln."),
        ("de", "Es kostet inkl. Steuer mtl. 3 Euro, vgl. Abb. 4 usw. |Dann kam der evang. Chor."),
        ("de", "„Wer?“ fragte er (?) leise... und ging."),
        ("de", "Er kam.[1] |Sie ging.[2][3] |<b>Gut.</b> |<i>Ja</i>. |{name} auch."),
        ("en", "Mr. J. K. Lee met Ms. Wu at 5 p.m. in the U.S. |Then Yahoo! fell. |So did I."),
        ("en", "help me. |he is no. 1 in the u.s. army. |say no. |why? |ask mr. lee."),
        ("fr", "M. Dupont voit Mme. Roy. |« Quoi ? » |Rien."),
        ("cs", "Dnes je 3. října, tzv. svátek. |Je mu 40. |Má děti."),
        ("tr", "1. Dünya Savaşı 20. yüzyılda oldu. |Doç. Dr. Ak geldi."),
        ("hu", "2020. május 3. napján jött. |Jó."),
        ("fi", "Hän tuli 3. päivänä. |Hyvä."),
        ("ru", "А. С. Пушкин, т.е. поэт, жил в г. Москва. |Да."),
        ("el", "Τι κάνεις; |Καλά."),
        ("hi", "डॉ. शर्मा आए। |वह गया।"),
        ("ar", "ذهب. |جاء؟ |نعم"),
        ("km", "ខ្ញុំ\u200bទៅ។ |គាត់មក។"),
    ],
)
def test_split_finds_the_sentences_and_join_restores_the_line(language, marked):
    line = marked.replace("|", "")
    segments = split_line(line, language, sentence_final_words=("mich.",), sentences_per_segment=1)
    assert segments == [sentence.strip() for sentence in marked.split("|")]
    assert "".join(text + " " * needs_space(text) for text in segments).strip() == line


@pytest.mark.parametrize(
    "marked",
    [
        "Ich bin müde.|Tom ist hier!|Wo bist du?|„Da.“|Gut.",
        "Er kam.<br>|Sie ging.\\n|Er nicht.[1]|Gut.|<b>Ja.</b>|<i>Nein.</i>",
        "ich bin müde.|tom ist hier.|wir lesen die datei readme.txt auf beispiel.de mit os.path",
        "Wir lesen mit os.path die Datei.",
        "<p>Eins</p>|<p>Zwei</p>",
        "Öffne readme.txt, System.IO.File und https://a.de/x?Y=1.Html für a.Bo@c.de um 8.30.",
    ],
)
def test_sentences_without_a_space_between_them_are_split(marked):
    assert split_line(marked.replace("|", ""), "de", (), 1) == marked.split("|")


@pytest.mark.parametrize("convert_case", [str, str.lower, str.upper])
@pytest.mark.parametrize("language", ["de", "en"])
def test_real_sentence_pairs_are_split_in_any_case(shared_data, language, convert_case):
    text = (shared_data / f"tatoeba-de-en/test.{language}").read_text()
    lines = [line for line in convert_case(text).splitlines() if line.endswith((".", "?", "!"))]
    missed = [
        first
        for first, second in pairwise(lines)
        if not any(map(first.endswith, split_line(f"{first} {second}", language, (), 1)))
    ]
    assert len(missed) < 0.005 * len(lines)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Schwes\xadter", "Schwester"),
        ("Er ﬂiegt ĳs", "Er fliegt ijs"),
        ("ﻣﺮﺣﺒﺎ ⼈ ｶﾞ 𝐓𝐨𝐦", "مرحبا 人 ガ Tom"),
        ("m² ½ ™ ทำ，", "m² ½ ™ ทำ，"),
    ],
)
def test_a_source_gets_plain_letters(text, expected):
    assert normalize_source(text) == expected


FRAGMENTS = [
    "Er",
    "kam",
    "Dr.",
    "3.",
    ". ",
    " ",
    "? ",
    '"',
    "„",
    "(",
    ")",
    "。",
    "」",
    "\xa0",
    "😀",
]
LINES = st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join).map(normalize_text)


@given(st.lists(LINES, min_size=20, max_size=20), st.integers(1, 3))
def test_splitting_removes_only_whitespace(lines, sentences_per_segment):
    for line in lines:
        segments = split_line(
            line, "de", sentence_final_words=(), sentences_per_segment=sentences_per_segment
        )
        assert "".join("".join(segments).split()) == "".join(line.split())
