"""A column is read because a flag or the header names it, or because there is no other."""

import csv
import io
import json
import logging
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conmt_fast.config.options import TrainConfig
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.readers.corpora import (
    fill_languages,
    get_config_languages,
    read_corpora,
    read_monolingual,
    read_pairs,
    read_side,
)
from conmt_fast.data.readers.test_sets import EvaluationFiles, read_test_set
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError

DE_EN = Languages("de", "en")
UNSET = Languages()
CELLS = {
    "S": ["Die Tür ist offen.", "Ich weiß es nicht.", "Wo ist Tom?"],
    "T": ["The door is open.", "I do not know.", "Where is Tom?"],
    "P": ["The gate is open.", "I know nothing.", "Where is he?"],
    "K": ["door.open", "answer.unknown", "search.tom"],
    "U": [f"https://example.org/{name}" for name in "abc"],
    "D": ["2021-03-04", "2022-05-06", "2023-07-08"],
    "C": ["news"] * 3,
    "_": [""] * 3,
}
PAIRS = list(zip(CELLS["S"], CELLS["T"], strict=True))
COLUMN_ERROR = "its columns are 1=.*--source-column and --target-column"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO)
    return caplog


def write_file(name, text):
    Path(name).write_text(text)
    return str(Path(name).absolute())


def format_delimited(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def format_jsonl(header, rows):
    values = (dict(zip(header, row, strict=True)) if header else row for row in rows)
    return "".join(json.dumps(value) + "\n" for value in values)


def format_tmx(units, srclang="*all*"):
    """Each unit is (attributes, {language: markup})."""
    lines = [f'<tmx version="1.4"><header srclang="{srclang}"/><body>']
    for attributes, cells in units:
        variants = (f'<tuv xml:lang="{k}"><seg>{text}</seg></tuv>' for k, text in cells.items())
        lines.append(f"<tu {attributes}>{''.join(variants)}</tu>")
    return "\n".join([*lines, "</body></tmx>"])


def format_po(pairs, language="en", entries=""):
    quote = lambda text: json.dumps(text, ensure_ascii=False)  # noqa: E731
    messages = (
        f'msgctxt "{index}"\nmsgid {quote(source)}\nmsgstr {quote(target)}\n\n'
        for index, (source, target) in enumerate(pairs)
    )
    return f'msgid ""\nmsgstr ""\n"Language: {language}\\n"\n\n{"".join(messages)}{entries}'


def format_xliff_1(pairs, units=""):
    cells = (f"<source>{escape(s)}</source><target>{escape(t)}</target>" for s, t in pairs)
    body = "".join(f'<trans-unit id="1">{text}</trans-unit>\n' for text in cells) + units
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">'
        f'<file source-language="de" target-language="en"><body>{body}</body></file></xliff>'
    )


def format_xliff_2(pairs, units=""):
    cells = (f"<source>{escape(s)}</source><target>{escape(t)}</target>" for s, t in pairs)
    body = "".join(f'<unit id="1"><segment>{text}</segment></unit>\n' for text in cells) + units
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="de" trgLang="en">'
        f"<file>{body}</file></xliff>"
    )


TABLE_WRITERS = {
    "commas.csv": format_delimited,
    "semicolons.csv": lambda header, rows: format_delimited(header, rows, delimiter=";"),
    "quoted.csv": lambda header, rows: format_delimited(header, rows, quoting=csv.QUOTE_ALL),
    "a.tsv": lambda header, rows: format_delimited(header, rows, delimiter="\t"),
    "a.jsonl": format_jsonl,
}


def write_table(name, header, layout):
    """Each letter of `layout` is a key of `CELLS`."""
    rows = list(zip(*(CELLS[key] for key in layout), strict=True))
    return write_file(name, TABLE_WRITERS[name](header.split(",") if header else None, rows))


@pytest.mark.parametrize("name", ["commas.csv", "a.tsv", "a.jsonl"])
@pytest.mark.parametrize(
    "header, layout, languages",
    [
        ("id,de,en", "KST", UNSET),
        ("id,en", "ST", UNSET),
        ("en,mt", "ST", UNSET),
        ("key,en,id", "KTS", Languages("id", "en")),
        ("completion,prompt", "TS", UNSET),
        ("src,mt,ref", "SPT", UNSET),
        ("src,mt,ref", "SPT", DE_EN),
        ("source,target,prediction", "STP", UNSET),
        ("source,reference,translation", "STP", UNSET),
        ("de,en,source", "STC", UNSET),
        ("de,en,note", "STP", DE_EN),
        ("text,en", "ST", DE_EN),
        ("source_url,target_url,source,target", "UUST", UNSET),
        ("targetPhrase,sourcePhrase", "TS", UNSET),
        ("mt_en,ref_en,de", "PTS", DE_EN),
        ("en-GB,en-US", "TS", Languages("en-US", "en-GB")),
        ("text,fr", "ST", Languages("de", "en", "text", "fr")),
        ("source,target", "TS", Languages(source_column="target")),
        ("Eins,Zwei,Drei", "TKS", Languages(source_column="Drei", target_column="1")),
        ("", "UUST", Languages(source_column="3", target_column="4")),
        ("", "TS", Languages(source_column="2")),
    ],
)
def test_declared_columns_are_read(name, header, layout, languages):
    assert list(read_pairs([write_table(name, header, layout)], languages)) == PAIRS


@pytest.mark.parametrize("name", ["commas.csv", "a.tsv", "a.jsonl"])
@pytest.mark.parametrize(
    "header, layout, languages",
    [
        ("", "CST", UNSET),
        ("", "UUST", DE_EN),
        ("", "DST", UNSET),
        ("text,fr", "ST", DE_EN),
        ("de,note", "SP", DE_EN),
        ("key,text", "KS", UNSET),
        ("text,source", "SC", UNSET),
        ("src,mt", "SP", UNSET),
        ("source_dataset,text,target,extra", "CSTK", UNSET),
        ("de,en", "ST", Languages(source_column="3")),
        ("de,en", "ST", Languages(source_column="0")),
        ("de,en", "ST", Languages(target_column="fr")),
        ("de,en", "ST", Languages(source_column="de", target_column="1")),
    ],
)
def test_undeclared_columns_raise_with_the_flags(name, header, layout, languages):
    with pytest.raises(UserError, match=COLUMN_ERROR):
        list(read_pairs([write_table(name, header, layout)], languages))


def test_the_order_of_unknown_json_keys_decides_nothing():
    with pytest.raises(UserError, match=COLUMN_ERROR):
        list(read_pairs([write_table("a.jsonl", "answer,question", "TS")]))


def test_a_first_row_of_language_codes_is_no_header():
    path = write_file("a.tsv", "".join(f"de\ten\t{s}\t{t}\n" for s, t in PAIRS))
    assert list(read_pairs([path], Languages("de", "en", "3", "4"))) == PAIRS


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_a_named_column_wins_whatever_it_contains(name):
    rows = [(f"第{n}章", "" if n < 1000 else "Same.", "A remark.") for n in range(1010)]
    path = write_file(name, TABLE_WRITERS[name](["zh", "en", "remark"], rows))
    assert list(read_pairs([path], Languages("zh", "en"))) == [row[:2] for row in rows]
    assert list(read_side(path, "source", Languages("zh"))) == [row[0] for row in rows]


def test_one_side_is_the_text_column_or_raises():
    assert list(read_side(write_table("commas.csv", "key,text", "KS"), "source")) == CELLS["S"]
    assert list(read_side(write_table("commas.csv", "text", "S"), "source")) == CELLS["S"]
    assert list(read_side(write_table("a.tsv", "", "ST"), "source")) == CELLS["S"]
    for header, layout in (("", "KS"), ("id,de", "KS"), ("text,source", "SC")):
        with pytest.raises(UserError, match=COLUMN_ERROR):
            list(read_side(write_table("commas.csv", header, layout), "source"))


@pytest.mark.parametrize("header", ["", "text\n"])
@pytest.mark.parametrize("last_line", ["", "Nein.\n", "Ja.\nNein.\nDoch.\n"])
def test_bare_commas_in_one_column_raise(header, last_line):
    path = write_file("a.csv", f"{header}Ja, gern.\nGut, danke.\n{last_line}")
    with pytest.raises(UserError, match=r"no header|2 cell\(s\), expected 1"):
        list(read_side(path, "source", Languages(source_column=header.strip() or None)))


@pytest.mark.parametrize("text", ["Report\n\ntext\nJa.\n", "Date:\t2024\n\nen\tde\nYes.\tJa.\n"])
def test_a_header_below_other_rows_raises(text):
    with pytest.raises(UserError, match="line 3 may be a header"):
        list(read_side(write_file("a.tsv", text), "source"))


def read_scored_columns(path, languages=UNSET):
    _, (references,), (translations,), _ = read_test_set(
        EvaluationFiles([], [path], [path]), languages
    )
    return list(references), list(translations)


@pytest.mark.parametrize(
    "header, layout, languages",
    [
        ("source,target,prediction", "STP", UNSET),
        ("src,mt,ref", "SPT", DE_EN),
        ("source,reference,output", "STP", UNSET),
        ("src,hyp,ref1,ref2", "SPKT", Languages(target_column="ref2")),
    ],
)
def test_translations_are_the_predictions(header, layout, languages):
    path = write_table("a.tsv", header, layout)
    assert read_scored_columns(path, languages) == (CELLS["T"], CELLS["P"])


@pytest.mark.parametrize(
    "header, layout, languages, message",
    [
        ("de,en", "ST", UNSET, "is the reference too"),
        ("de,en,Engine", "STP", Languages(target_column="en"), "is the reference too"),
        ("source,target,Engine", "STP", UNSET, COLUMN_ERROR),
        ("de,en,google_en", "STP", DE_EN, COLUMN_ERROR),
        ("de,en,prediction", "S_P", UNSET, "is empty"),
    ],
)
def test_no_other_column_is_scored(header, layout, languages, message):
    with pytest.raises(UserError, match=message):
        read_scored_columns(write_table("a.tsv", header, layout), languages)


def test_the_target_flag_names_the_translations_beside_a_plain_reference():
    reference = write_file("reference.txt", "\n".join(CELLS["T"]))
    files = EvaluationFiles([], [reference], [write_table("a.tsv", "de,prediction,B", "STP")])
    assert read_test_set(files, Languages(target_column="B"))[2] == [tuple(CELLS["P"])]
    files = EvaluationFiles([], [reference], [write_table("a.tsv", "de,en", "SC")])
    assert read_test_set(files, UNSET)[2] == [tuple(CELLS["C"])]


def test_test_tables_share_a_direction_and_a_study_passes_its_flags():
    source, reference = write_table("a.tsv", "de,en", "SP"), write_table("a.jsonl", "en,de", "TS")
    expected = [[tuple(CELLS["S"])], [tuple(CELLS["T"])], [], []]
    assert read_test_set(EvaluationFiles([source], [reference]), UNSET) == expected
    path = write_table("commas.csv", "", "ST")
    assert read_test_set(EvaluationFiles([path], [path]), UNSET) == expected
    path = write_table("commas.csv", "", "KTS")
    options = TrainConfig(train=(path,), source_column="3", target_column="2")
    languages = get_config_languages(fill_languages(options))
    assert read_test_set(EvaluationFiles([path], [path]), languages) == expected


def test_a_flag_may_list_a_column_for_each_table():
    train, valid = write_table("a.tsv", "", "KST"), write_table("commas.csv", "", "TSK")
    monolingual = write_table("quoted.csv", "", "UKDT")
    flags = {"source_column": "2", "target_column": "3,1,4"}
    options = TrainConfig(train=(train,), valid=(valid,), monolingual=monolingual, **flags)
    for paths in (options.train, options.valid):
        assert list(map(list, read_corpora(paths, options))) == [PAIRS]
    assert list(read_monolingual(monolingual, options)) == CELLS["T"]


@pytest.mark.parametrize("row_count", [5, 1200])
@pytest.mark.parametrize("keys", [["source", "target"], ["de", "english"], ["de", "Text"]])
def test_json_keys_that_change_raise_with_the_line_number(row_count, keys):
    text = format_jsonl(["de", "en"], PAIRS[:1] * row_count) + format_jsonl(keys, PAIRS)
    with pytest.raises(UserError, match=f"line {row_count + 1}: the keys change"):
        list(read_pairs([write_file("a.jsonl", text)], DE_EN))


@pytest.mark.parametrize("row_count", [1, 3, 3000])
@pytest.mark.parametrize("indent", [None, 2])
def test_whole_json_documents_raise_with_a_short_message(row_count, indent):
    records = [{"de": "Ja.", "en": "Yes."}] * row_count
    frame = {key: dict.fromkeys(range(row_count + 1), text) for key, text in records[0].items()}
    for value in (records, frame):
        path = write_file("a.json", json.dumps(value, indent=indent))
        with pytest.raises(UserError) as error:
            list(read_pairs([path], DE_EN))
        assert len(str(error.value)) < len(path) + 250


@pytest.mark.parametrize("name", ["a.jsonl", "commas.csv"])
def test_a_change_of_direction_raises_with_the_line_number(name):
    header = ["src_lang", "tgt_lang", "src", "tgt"]
    rows = [("de", "en", *PAIRS[0])] * 1500
    path = write_file(name, TABLE_WRITERS[name](header, rows))
    assert list(read_pairs([path], DE_EN)) == PAIRS[:1] * 1500
    with pytest.raises(UserError, match="src_lang is 'de', expected 'en'"):
        list(read_pairs([path], Languages("en", "de")))
    write_file(name, TABLE_WRITERS[name](header, [*rows, ("en", "de", *PAIRS[0][::-1])]))
    with pytest.raises(UserError, match=f"line {1501 + name.endswith('csv')}: src_lang is 'en'"):
        list(read_pairs([path]))


def test_weblates_fuzzy_rows_are_dropped_and_counted(log):
    header = ["location", "source", "target", "id", "fuzzy", "context", "translator_comments"]
    rows = [("a.py:1", *pair, "", n == 1, "", "") for n, pair in enumerate(PAIRS)]
    path = write_file("weblate.csv", format_delimited(header, rows))
    assert list(read_pairs([path])) == [PAIRS[0], (PAIRS[1][0], ""), PAIRS[2]]
    assert list(read_side(path, "source")) == CELLS["S"]
    sources, references, *_ = read_test_set(EvaluationFiles([path], [path]), UNSET)
    assert list(zip(*sources, *references, strict=True)) == PAIRS[::2]
    assert log.messages == [f"{path}: dropped 1 fuzzy or untranslated entries"]


@pytest.mark.parametrize("languages", [UNSET, DE_EN, Languages("de-de", "en-us")])
@pytest.mark.parametrize("first_count", [3, 1100])
def test_a_tmx_language_is_matched_in_each_unit(languages, first_count):
    codes = ["en-US"] * first_count + ["en-GB"] * 27
    units = [("", {"de-DE": PAIRS[0][0], code: PAIRS[0][1]}) for code in codes]
    path = write_file("a.tmx", format_tmx([*units, ("", {"de-DE": "Allein."})]))
    assert list(read_pairs([path], languages)) == [*PAIRS[:1] * len(codes), ("Allein.", "")]


@pytest.mark.parametrize("header, attributes", [("de", ""), ("en", 'srclang="de-DE"')])
def test_srclang_decides_the_direction(header, attributes):
    units = [(attributes, {"en-US": target, "de-DE": source}) for source, target in PAIRS]
    assert list(read_pairs([write_file("a.tmx", format_tmx(units, header))])) == PAIRS


@pytest.mark.parametrize(
    "markup, expected",
    [
        ("Tür<ph>&lt;br/&gt;</ph>Licht", "Tür Licht"),
        ("Tür<ph/>Licht", "Tür Licht"),
        ("Tür<ut>\\line </ut>Licht", "Tür Licht"),
        ("Tür<ept>&lt;/li&gt;</ept><bpt>&lt;li&gt;</bpt>Licht", "Tür Licht"),
        ("<ph>{count}</ph> Türen, <ph>%s</ph>.", "{count} Türen, %s."),
        ("Haus<bpt>&lt;b&gt;</bpt>tür<ept>&lt;/b&gt;</ept><!-- a -->!", "Haustür!"),
    ],
)
def test_tmx_placeholders_stay_and_breaks_become_spaces(markup, expected):
    path = write_file("a.tmx", format_tmx([("", {"de": markup, "en": "Text."})]))
    assert list(read_pairs([path])) == [(expected, "Text.")]


def test_an_invalid_character_in_tmx_raises_with_the_line_number():
    units = [("", {"de": "Ja.", "en": "Yes." if n != 2000 else "&#x1E;"}) for n in range(3001)]
    with pytest.raises(UserError, match="line 2002: not valid XML"):
        list(read_pairs([write_file("a.tmx", format_tmx(units))]))


def test_po_has_plurals_and_no_fuzzy_or_obsolete_entries(log):
    entries = (
        '#, fuzzy\nmsgid "Alt."\nmsgstr "Stale."\n\nmsgid "Neu."\nmsgstr ""\n\n'
        'msgid "%d Tür"\nmsgid_plural "%d Türen"\nmsgstr[0] "%d door"\nmsgstr[1] "%d doors"\n\n'
        'msgid ""\n"Zwei\\n"\n"Zeilen."\nmsgstr "Two\\nlines."\n\n'
        '#~ msgid "Weg."\n#~ msgstr "Gone."'
    )
    path = write_file("a.po", format_po(PAIRS, "en_GB", entries))
    expected = [("%d Tür", "%d door"), ("%d Türen", "%d doors"), ("Zwei Zeilen.", "Two lines.")]
    assert list(filter(all, read_pairs([path]))) == PAIRS + expected
    assert log.messages == [f"{path}: dropped 2 fuzzy or untranslated entries"]
    assert list(read_side(path, "source"))[-1] == "Zwei Zeilen."
    assert fill_languages(TrainConfig(train=(path,))).target_lang == "en-GB"
    with pytest.raises(UserError, match="no unique column"):
        list(read_pairs([path], Languages("de", "fr")))


def test_po_plurals_follow_the_languages_rule():
    forms = "".join(f'msgstr[{n}] "Form {n}."\n' for n in range(6))
    path = write_file("a.po", format_po([], "ar", f'msgid "One."\nmsgid_plural "Many."\n{forms}'))
    assert list(read_pairs([path])) == [("One.", "Form 1."), ("Many.", "Form 3.")]


@pytest.mark.parametrize("entry", ['msgid "a"\nmsgstr "cut', 'msgid "a"\nmsgtxt "b"'])
def test_invalid_po_raises_with_the_line_number(entry):
    with pytest.raises(UserError, match="line 6: not valid PO"):
        list(read_pairs([write_file("a.po", format_po([], entries=entry))]))


def test_xliff_has_placeholders_and_no_unfinished_units():
    first = format_xliff_1(
        PAIRS,
        '<trans-unit><source><x equiv-text="{n}"/> <g>Türen</g></source><target>{n} doors</target>'
        "<alt-trans><target>Other.</target></alt-trans></trans-unit>"
        '<trans-unit><source>A.</source><target state="needs-translation">A.</target></trans-unit>'
        '<group translate="no"><trans-unit><source>B.</source><target>B.</target></trans-unit>'
        "</group><trans-unit><source>C.</source></trans-unit>",
    )
    second = format_xliff_2(
        PAIRS,
        '<unit><originalData><data id="d">{n}</data></originalData><segment><source>'
        '<ph dataRef="d"/> <pc>Türen</pc></source><target><ph disp="{n}"/> doors</target></segment>'
        '<segment state="initial"><source>A.</source><target>A.</target></segment></unit>',
    )
    for text in (first, second):
        pairs = read_pairs([write_file("a.xlf", text)])
        assert list(filter(all, pairs)) == [*PAIRS, ("{n} Türen", "{n} doors")]


@pytest.mark.parametrize(
    "text, message",
    [
        ("1\n00:00:01,000 --> 00:00:02,500\nHallo.\n", "line 2: subtitles .SRT"),
        ("WEBVTT\n\n00:01.000 --> 00:02.500\nHallo.\n", "line 1: subtitles"),
        ("# A comment.\n" + format_po(PAIRS), "line 2: gettext PO"),
        (format_xliff_1(PAIRS), "line 1: SGML or XML"),
    ],
    ids=range(4),
)
def test_a_document_format_is_not_read_as_prose(text, message):
    with pytest.raises(UserError, match=message):
        list(read_side(write_file("a.txt", text), "source"))


# Cells that look like ids, dates, URLs, constants or sentences, in several scripts.
_words = st.text("abcÜßя語ش7😀\"',;|<&{\\", min_size=1, max_size=6)
_sentences = st.lists(_words, min_size=1, max_size=4).map(lambda words: " ".join(words) + "!")
_cells = _sentences | st.sampled_from([*CELLS["U"], *CELLS["D"], "17", "a-1", "Same!"])
_NAMES = [("de", "en"), ("German", "English"), ("text_de", "text_en"), ("Source (de)", "EN")]
_ROLES = [("source", "target"), ("src", "ref"), ("prompt", "completion"), ("input", "output")]
_OTHERS = ["id", "key", "note", "url", "prediction", "Remark", "split"]


@pytest.mark.parametrize("name", TABLE_WRITERS)
@settings(max_examples=40)
@given(data=st.data())
def test_every_layout_is_read_by_its_declaration_alone(name, data):
    declaration = data.draw(st.sampled_from(["languages", "roles", "names", "numbers", "none"]))
    choices = {"languages": _NAMES, "roles": _ROLES}.get(declaration, [("Links", "Rechts")])
    source, target = data.draw(st.sampled_from(choices))
    others = data.draw(st.lists(st.sampled_from(_OTHERS), unique=True, max_size=3))
    header = data.draw(st.permutations([source, target, *others]))
    rows = data.draw(st.lists(st.tuples(*[_cells] * len(header)), min_size=2, max_size=6))
    indices = header.index(source), header.index(target)
    languages = {
        "languages": DE_EN,
        "names": Languages("de", "en", source, target),
        "numbers": Languages(None, None, *(str(index + 1) for index in indices)),
    }.get(declaration, UNSET)
    has_header = declaration not in ("numbers", "none")
    text = TABLE_WRITERS[name](header if has_header else None, rows)
    if has_header and name != "a.jsonl":
        text = data.draw(st.sampled_from(["", "\ufeff", "Our corpus\n\n"])) + text
    path = write_file(name, text)
    if declaration == "none" and others:
        with pytest.raises(UserError, match=COLUMN_ERROR):
            list(read_pairs([path]))
        return
    indices = (0, 1) if declaration == "none" else indices
    assert list(read_pairs([path], languages)) == [(r[indices[0]], r[indices[1]]) for r in rows]
    if declaration != "none":
        for side, index in zip(("source", "target"), indices, strict=True):
            assert list(read_side(path, side, languages)) == [row[index] for row in rows]


BILINGUAL_WRITERS = {
    "a.po": format_po,
    "a.xliff": format_xliff_1,
    "a.xlf": format_xliff_2,
    "a.tmx": lambda pairs: format_tmx(
        [("", {"en-GB": escape(target), "de": escape(source)}) for source, target in pairs], "de"
    ),
}


@pytest.mark.parametrize("name", BILINGUAL_WRITERS)
@given(pairs=st.lists(st.tuples(_cells, _cells), min_size=1, max_size=6))
def test_bilingual_formats_are_read_in_either_direction(name, pairs):
    path = write_file(name, BILINGUAL_WRITERS[name](pairs))
    assert list(read_pairs([path])) == list(read_pairs([path], DE_EN)) == pairs
    for languages in (Languages("en", "de"), Languages(source_column="2", target_column="1")):
        assert list(read_pairs([path], languages)) == [pair[::-1] for pair in pairs]
