"""The output checker compares numbers by value, and other protected spans exactly."""

from decimal import Decimal
from functools import cache

import pytest
from babel.numbers import format_decimal
from hypothesis import given, settings
from hypothesis import strategies as st

from conmt_fast.data.readers.columns import Languages
from conmt_fast.inference.text_config import create_text_config
from conmt_fast.text.checks import has_loop
from conmt_fast.text.protected_spans import find_spans

ZEROS = "0٠۰०০๐０"  # of Latin, Arabic, Persian, Devanagari, Bengali, Thai and full-width digits
LOCALES = ["en", "de", "fr", "hi", "de-CH"]


@cache
def create_checker(source_lang, target_lang):
    return create_text_config(Languages(source_lang, target_lang)).create_checker()


def check(source, translation, languages=("de", "en")):
    checker = create_checker(*languages)
    return checker.check(checker.parse_source(source), translation)


def write_number(value, locale, zero):
    text = format_decimal(value, locale=locale.replace("-", "_"), decimal_quantization=False)
    return text.translate({ord("0") + digit: ord(zero) + digit for digit in range(10)})


@pytest.mark.parametrize(
    "span",
    [
        *("%lu", "%.2f", "%-10s", "%@", "%1$s", "%(name)s", "%{name}", "${a}", "$HOME", "%PATH%"),
        *("{user.name}", "{{ name }}", "{n, plural, one {# Datei} other {{n} Dateien}}", r"\n"),
        *('<a href="/x" title="a > b">', "</a>", "<br />", "&nbsp;", "XY0455550912", "ABC-123"),
        *("https://de.wikipedia.org/wiki/Köln", "https://zh.wikipedia.org/wiki/北京"),
        *("https://a.org/wiki/A_(b)", "jürgen@müller.de", "👨‍👩‍👧", "🇩🇪", "1️⃣", "-1 500,5 €"),
        *("example.com", "de.example.org/a?b=1", "config.yaml", r"C:\Users\tom\new.txt", "@tom_k"),
        *("<%= name %>", "[[count]]", "[12]", "1e-5", "+49", "±3"),
    ],
)
def test_a_span_is_matched_whole(span):
    for template in ("Siehe {}, bitte.", "({})", "请看{}。"):
        assert [found.text for found in find_spans(template.format(span))] == [span]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Öffne /etc/hosts mit `vi -R` für .5 s.", ["/etc/hosts", "`vi -R`", ".5"]),
        ("er/sie/es, geht`s gut, gibt`s das? ja.doch, 2+3 usw...5", ["2", "3", "5"]),
    ],
)
def test_paths_and_code_are_spans_and_similar_prose_is_not(text, expected):
    assert [span.text for span in find_spans(text)] == expected


@pytest.mark.parametrize(
    "source, translation, languages, lost",
    [
        ("It is .5 litres.", "Es sind 0,5 Liter.", ("en", "de"), []),
        ("It is .5 litres.", "Es sind 5 Liter.", ("en", "de"), [".5"]),
        ("Um 6:30 Uhr.", "À 18:30.", ("de", "fr"), ["6:30"]),
        ("A 10-year plan.", "Ein zehnjähriger Plan.", ("en", "de"), []),
        ("He has 5 cats.", "Er hat fünfzehn Katzen.", ("en", "de"), ["5"]),
        ("It is 15,300.", "Es sind fünfzehntausenddreihundert.", ("en", "de"), []),
        ("It is 55,000 or 111,000.", "是五万五千或十一万一千。", ("en", "zh"), []),
        ("It is 50,000.", "是五万五千。", ("en", "zh"), ["50,000"]),
    ],
)
def test_numbers_are_read_by_the_rules_of_their_language(source, translation, languages, lost):
    assert [span.text for span in check(source, translation, languages).lost] == lost


@pytest.mark.parametrize(
    "source, translation",
    [
        ("Es sind 30 500.", "It is 30,500."),
        ("Am 17.03.1930 kam er.", "He came on 17 March 1930."),
        ("Um 18:30 Uhr.", "At 6:30 p.m."),
        ("Um 18.30 Uhr.", "At 6.30pm."),
        ("Um 8:00 Uhr.", "At eight."),
        ("Ich habe 4,50 Dollar.", "I have $4.50."),
        ("Es kostet 300 $.", "It costs 300 dollars."),
        ("Es sind -31 Grad.", "It is minus 31 degrees."),
        ("Es sind 1.500.000.", "It is 1.5 million."),
        ("Seite 10-12.", "Pages 10 to 12."),
        ("Er hat 23 Hunde und drei Katzen.", "He has twenty-three dogs and 3 cats."),
        ("Es ist halb acht.", "It is 7:30."),
        ("Es sind 15 Meter.", "It is 50 feet."),
        ("Es sind 1,6 Kilometer.", "It is 1,600 meters."),
        ("Es sind 14 Kilo.", "It is thirty pounds."),
        ("Es sind 70 000 Yen.", "It is seventy thousand yen."),
        ("Nur 10 Sekunden.", "Only ten seconds."),
        ("Von 19:30 bis 22 Uhr.", "From 7:30 to 10 o'clock."),
        ("Es sind ٣٥٠.", "It is 350."),
        ("%1$s hat %2$d", "%2$d belong to %1$s"),
        ("<b>Rot</b> und <i>blau</i>", "<i>Blue</i> and <b>red</b>"),
    ],
)
def test_a_correct_translation_has_no_fault(source, translation):
    assert check(source, translation).fault_count == 0


@pytest.mark.parametrize(
    "source, translation, lost, surplus",
    [
        ("Ich habe 4,50 Dollar.", "I have 450 dollars.", ["4,50"], ["450"]),
        ("Um 8:00 Uhr.", "At 800.", ["8:00"], ["800"]),
        ("Um 18:30 Uhr.", "At 6:30 a.m.", ["18:30"], ["6:30"]),
        ("Es sind 16 Meter.", "It is 17 meters.", ["16"], ["17"]),
        ("Es sind 1,6 Kilometer.", "It is 1,650 meters.", ["1,6"], ["1,650"]),
        ("Es sind 70 Yen.", "It is seventy thousand yen.", ["70"], []),
        ("Es sind -31 Grad.", "It is 31 degrees.", ["-31"], ["31"]),
        ("Es sind 1.500.", "It is 1.500.", ["1.500"], ["1.500"]),
        ("Es sind 5 Billionen.", "It is 5 billion.", ["5"], ["5"]),
        ("Ruf 0301 an.", "Call 301.", ["0301"], ["301"]),
        ("17 Katzen und 23 Hunde", "1700 cats and dogs", ["17", "23"], ["1700"]),
        ("Er hat 3 Katzen.", "He has two cats.", ["3"], []),
        ("Er hat 17 Katzen.", "He has 17 cats 17.", [], ["17"]),
        ("Es kostet 300 $.", "It costs 300 euros.", ["300 $"], ["300"]),
        ("Es kostet 300 Dollar.", "It costs €300.", ["300"], ["€300"]),
        ("Es kostet 318,47 €.", "It costs 318.47 €}.", [], ["}"]),
        ("%s hat %d", "%d has %s", ["%s", "%d"], ["%d", "%s"]),
        ("%s nach %s", "%s to", ["%s", "%s"], ["%s"]),
        ("Hallo %s", "Hello %s %s", ["%s"], ["%s", "%s"]),
        ("ist <b>rot</b>", "is </b>red<b>", ["<b>", "</b>"], ["</b>", "<b>"]),
        ("ist <b>rot</b>", "is red <b></b>", ["<b>", "</b>"], ["<b>", "</b>"]),
        ("Siehe www.a.de", "See www.a.de/b", ["www.a.de"], ["www.a.de/b"]),
    ],
)
def test_a_wrong_translation_names_its_spans(source, translation, lost, surplus):
    verdict = check(source, translation)
    assert [span.text for span in verdict.lost] == lost
    assert [span.text for span in verdict.surplus] == surplus


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.decimals(-(10**9), 10**9, places=3).filter(lambda value: abs(value) > 25),
    st.tuples(*[st.sampled_from(LOCALES)] * 2),
    st.tuples(*[st.sampled_from(ZEROS)] * 2),
    st.sampled_from([Decimal(-1), Decimal(10), Decimal(1000), Decimal("0.001")]),
)
def test_numbers_are_compared_by_value_in_every_script(value, locales, zeros, factor):
    source = f"aa {write_number(value, locales[0], zeros[0])} bb"
    same, other = (
        f"cc {write_number(v, locales[1], zeros[1])} dd" for v in (value, value * factor)
    )
    assert check(source, same, locales).fault_count == 0
    assert len(check(source, other, locales).lost) == 1
    checker = create_checker(*locales)
    parsed = checker.parse_source(source)
    assert check(source, checker.render_span(parsed, parsed.spans[0]), locales).fault_count == 0


@pytest.mark.parametrize(
    "source, translation, expected",
    [
        ("Open", "- - - - - - - - - -", True),
        ("Er geht.", "He goes and he goes and he goes and he goes and he goes.", True),
        (
            "Nein, nein, nein, nein, nein, nein!",
            "Non, non, non, non, non, non, non, non, non!",
            False,
        ),
        ("Er hat viel.", "He has 100000000000000000000000000 of them.", False),
    ],
)
def test_loops_are_detected(source, translation, expected):
    assert has_loop(source, translation) == expected


@pytest.mark.slow
def test_few_numbers_of_human_translations_count_as_lost(shared_data):
    test_sets = [
        ("2014.en-de.de", "2014.en-de.en", "de", "en"),
        ("2016.ro-en.ro", "2016.ro-en.en", "ro", "en"),
        ("2019.en", "2019.ar.de", "en", "de"),
    ]
    lost_count = count = 0
    for source, target, *languages in test_sets:
        sides = (shared_data / "wmt" / f"newstest{name}" for name in (source, target))
        for pair in zip(*(path.read_text().split("\n") for path in sides), strict=True):
            if any(map(str.isdigit, pair[0])):
                verdict = check(*pair, languages)
                count += sum(span.kind == "number" for span in verdict.checked)
                lost_count += sum(span.kind == "number" for span in verdict.lost)
    assert count > 2000
    assert lost_count < 0.02 * count
