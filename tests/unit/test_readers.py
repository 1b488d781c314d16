"""Every input format yields the same pairs, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import unicodedata
import zipfile
from xml.sax.saxutils import escape

import pytest
from xopen import xopen

from conmt_fast.config.options import TrainConfig
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.readers.corpora import (
    detect_corpus_languages,
    fill_languages,
    group_corpus_files,
    read_corpora,
    read_pairs,
    read_paraphrases,
    read_side,
)
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import write_lines
from conmt_fast.text.normalization import normalize_text

PAIRS = [
    ("Grüß dich!", "Hi there!"),
    ('Er sagte "ja".', 'He said "yes".'),
    ("Ich weiß, dass es regnet.", "I know that it rains."),
    ("Gut; sehr gut & <mehr>.", "Good; very good, & <more>."),
]
NUMBERED_PAIRS = [(f"Das ist Satz {n}.", f"This is sentence {n}.") for n in range(30)]
DE_EN = Languages("de", "en")


def format_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_jsonl(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def format_tmx(rows, languages=("de-DE", "en-US"), source="de-DE"):
    units = ""
    for row in rows:
        cells = zip(languages, map(escape, row), strict=True)
        variants = (f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in cells)
        units += f"<tu>{''.join(variants)}</tu>\n"
    return f'<tmx version="1.4"><header srclang="{source}"/><body>{units}</body></tmx>'


def create_tar(content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo("a.tsv")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def create_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr("a.tsv", content)
    return buffer.getvalue()


TSV = format_tsv(PAIRS)
SWAPPED = [pair[::-1] for pair in PAIRS]


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write


VALID_FILES = {
    "clean.txt": TSV,
    "bom.tsv": "\ufeff" + TSV,
    "crlf.tsv": TSV.replace("\n", "\r\n"),
    "unterminated.tsv": TSV.rstrip("\n"),
    "doubled.tsv": TSV.replace('Er sagte "ja".', '"Er sagte ""ja""."'),
    "padded.tsv": TSV.replace("\n", "\t\n"),
    "decomposed.tsv": unicodedata.normalize("NFD", TSV),
    **{
        f"separator-{n}.tsv": TSV.replace(" ", separator)
        for n, separator in enumerate("\r\0\f\x85\u2028")
    },
    "quoted.tsv": format_csv(PAIRS, delimiter="\t"),
    "all-quoted.tsv": format_csv(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "titled.tsv": "Our corpus\t\n\t\nde\ten\n" + TSV,
    "a.csv": format_csv(PAIRS),
    "semicolons.CSV": format_csv([("de", "en"), *PAIRS], delimiter=";"),
    "stated.csv": "sep=|\n" + format_csv(PAIRS, delimiter="|"),
    "wrapped.csv": format_csv((s.replace(" ", "\n", 1), t) for s, t in PAIRS),
    "indexed.csv": format_csv([("id", "de", "en"), *((n, *p) for n, p in enumerate(PAIRS))]),
    "nested.jsonl": format_jsonl({"id": "7", "translation": {"de": s, "en": t}} for s, t in PAIRS),
    "sides.jsonl": format_jsonl({"tgt": t, "src": s} for s, t in PAIRS),
    "lists.jsonl": format_jsonl(PAIRS),
    "a.tmx": format_tmx(PAIRS),
    "source-last.tmx": format_tmx(SWAPPED, ("EN", "DE"), source="de"),
    "formatted.tmx": format_tmx(PAIRS).replace(
        "dich", "<bpt>&lt;b&gt;</bpt><hi>dich</hi><ept>x</ept>"
    ),
    "wide.tmx": format_tmx(PAIRS).encode("utf-16"),
    "a.tsv.gz": gzip.compress(TSV.encode()),
    "a.TSV.GZ": gzip.compress(TSV.encode()),
    "a.csv.xz": lzma.compress(format_csv(PAIRS).encode()),
    "a.tmx.bz2": bz2.compress(format_tmx(PAIRS).encode()),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_every_format_yields_the_same_pairs(write_file, name):
    assert list(read_pairs([write_file(name, VALID_FILES[name])])) == PAIRS


def test_zstandard_is_read_and_written(tmp_path):
    path = tmp_path / "a.tsv.zst"
    write_lines(path, TSV.splitlines())
    assert path.read_bytes().startswith(b"\x28\xb5\x2f\xfd")
    with xopen(path) as file:
        assert file.read() == TSV
    assert list(read_pairs([path])) == PAIRS


def test_cells_with_commas_are_unquoted_only_if_quoting_is_consistent(write_file):
    rows = [('"Ja, gern."', "Gladly."), ("Nein.", '"No, thanks."')]
    expected = [("Ja, gern.", "Gladly."), ("Nein.", "No, thanks.")]
    assert list(read_pairs([write_file("a.tsv", format_tsv(rows))])) == expected
    for row in (("Gut, gut.", "Fine."), ('"Geh!"', '"Go!"'), ('Sag "a".', "Say a.")):
        assert list(read_pairs([write_file("b.tsv", format_tsv([*rows, row]))])) == [*rows, row]


def test_adjacent_quotations_keep_their_quotes(write_file):
    rows = [('"Wann?" "Jetzt."', '"几点？""现在。"')]
    assert list(read_pairs([write_file("a.tsv", format_tsv(rows))])) == rows


def test_a_quotation_over_two_lines_does_not_merge_rows(write_file):
    rows = [("Komm.", '"Come.'), ("Jetzt.", 'Now."'), ("Ende.", "End.")]
    assert list(read_pairs([write_file("a.tsv", format_tsv(rows))])) == rows


@pytest.mark.parametrize(
    "header",
    [
        "de\ten",
        "DEU\tENG",
        "source\ttarget",
        "Source (de)\tTarget (en)",
        "German\tEnglish",
        "Deutsch\tEnglisch",
        "German text\tEnglish text",
        "text_de\ttext_en",
        '"src_text"\t"tgt_text"',
        "sentence1\tsentence2",
        "input\toutput",
        "Quelle\tZiel",
    ],
)
@pytest.mark.parametrize("languages", [Languages(), DE_EN])
def test_a_header_row_is_skipped(write_file, header, languages):
    assert list(read_pairs([write_file("a.tsv", f"\ufeff{header}\r\n{TSV}")], languages)) == PAIRS


@pytest.mark.parametrize(
    "first",
    [
        "Ja\tYes",
        "Text\tText",
        "Deutsch.\tGerman.",
        "Deutsch\tGerman",
        "es regnet\tit rains",
        "tom sah sie\ttom saw her",
        "文本 text\tsource",
    ],
)
def test_a_short_first_pair_is_not_a_header(write_file, first):
    pairs = list(read_pairs([write_file("a.tsv", f"{first}\n{TSV}")]))
    assert pairs == [tuple(first.split("\t")), *PAIRS]


def test_the_rows_below_do_not_decide_whether_the_first_is_a_header(write_file):
    rows = [("haus", "house"), *NUMBERED_PAIRS]
    path = write_file("a.tsv", format_tsv(rows))
    assert list(read_pairs([path])) == rows
    assert list(read_pairs([path], Languages(source_column="haus"))) == NUMBERED_PAIRS


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.tsv", format_tsv([("en", "de"), *SWAPPED])),
        ("a.tsv", format_tsv([("Englisch", "fr", "Deutsch"), *((t, "Oui.", s) for s, t in PAIRS)])),
        ("a.jsonl", format_jsonl({"translation": {"en": t, "de": s}} for s, t in PAIRS)),
        ("a.tmx", format_tmx(SWAPPED, ("en-GB", "de-AT"), source="en-GB")),
    ],
    ids=range(4),
)
def test_columns_are_selected_by_language(write_file, name, content):
    path = write_file(name, content)
    assert list(read_pairs([path], DE_EN)) == PAIRS
    assert list(read_side(path, "target", DE_EN)) == [target for _, target in PAIRS]
    with pytest.raises(UserError, match="no unique column for cs"):
        list(read_pairs([path], Languages("cs", "en")))


def test_validation_is_read_in_the_direction_of_training(write_file):
    train = write_file("train.tsv", format_tsv([("sv", "en"), *PAIRS]))
    valid = write_file("valid.tsv", format_tsv([("en", "sv"), *SWAPPED]))
    config = TrainConfig(train=(train,), valid=(valid,))
    assert [list(pairs) for pairs in read_corpora(config.valid, config)] == [PAIRS]
    assert (fill_languages(config).source_lang, fill_languages(config).target_lang) == ("sv", "en")


def test_a_missing_key_leaves_a_blank_side(write_file):
    records = [{"en": "Alone."}, *({"de": source, "en": target} for source, target in PAIRS)]
    assert list(read_pairs([write_file("a.jsonl", format_jsonl(records))])) == [
        ("", "Alone."),
        *PAIRS,
    ]


def test_each_table_is_a_corpus():
    paths = ["a.tsv", "b.csv.gz", "c.de", "c.en"]
    assert group_corpus_files(paths) == [["a.tsv"], ["b.csv.gz"], ["c.de", "c.en"]]
    with pytest.raises(UserError, match=r"c\.de is unpaired"):
        group_corpus_files(["c.de", "a.tsv"])


def test_languages_follow_the_suffixes():
    train = ("a.de", "x.de-en.en.gz", "b.pt_BR", "b.en", "train.src", "train.txt")
    expected = [("de", "en"), ("pt_BR", "en"), (None, "en")]
    assert list(map(tuple, detect_corpus_languages(TrainConfig(train=train)))) == expected


INVALID_FILES = [
    ("a.tsv", "a.\tb.\nc.\td.\te.\n", "line 2: 3 cell"),
    ("a.tsv", "a.\tb.\n\nno tab\n", "line 3: 1 cell"),
    ("a.de", "Eins, zwei.\nDrei, vier.\n", "has one column"),
    ("a.tsv", "a\tb\nü\tc\n".encode("latin-1"), "line 2: not UTF-8"),
    ("a.tsv", TSV.encode("utf-16"), "not UTF-8 but UTF-16"),
    ("a.tsv", "Go.\tGeh.\nRun.\tLauf.\n".encode("utf-16-le"), "UTF-16"),
    ("a.tsv", "Иди домой.\tБеги туда.\n".encode("utf-16-be"), "UTF-16"),
    ("a.tsv", TSV.replace("\n", "\r"), "end in CR alone"),
    ("a.tsv", TSV.replace("\n", "\r") * 9000, "end in CR alone"),
    ("a.tsv", b"a\t" + b"b" * 2**20, "line 1: over 1 MiB"),
    ("a.tar.gz", create_tar(TSV.encode()), "is a tar archive"),
    ("a.xlsx", create_zip(TSV), "is a zip archive or a workbook"),
    ("a.gz", gzip.compress(TSV.encode())[:-12], "corrupt compressed data"),
    ("a.xz", lzma.compress(TSV.encode())[:-40], "corrupt compressed data"),
    ("a.zst", b"\x28\xb5\x2f\xfdnonsense, at length", "corrupt compressed data"),
    ("a.gz", "plain", "corrupt compressed data"),
    ("a.csv", 'a.,b.\nc.,d.\n"e.,f.\n', "line 3: a cell's quotes do not match"),
    ("a.csv", "de,en,fr\nJa.,Yes.,Oui.\n", "3='fr'; choose by --source-column"),
    ("a.jsonl", '{"de": "Ja.", "en": "Yes."}\n{"de": "Nein.",\n', "line 2: not one JSON object"),
    ("a.jsonl", '{"de": "Ja.", "en": "Yes."}\n{"de": 3, "en": "x"}', "line 2: de is not a string"),
    ("a.json", '[{"de": "Ja.", "en": "Yes."}]', "line 1: not one JSON object"),
    ("a.tmx", format_tmx(PAIRS)[:-20], "line 4: not valid XML"),
    ("a.tsv", "Ein Ha@@ us.\tA ho@@ use.\n" * 5, "line 1: the text is split into subwords"),
]


@pytest.mark.parametrize("name, content, message", INVALID_FILES, ids=range(len(INVALID_FILES)))
def test_an_invalid_file_raises_with_its_name(write_file, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read_pairs([write_file(name, content)]))


@pytest.mark.parametrize(
    "text, message",
    [
        ('<refset setid="news">\n<doc id="1">\n<seg id="1">Hi.</seg>\n', "line 1: SGML"),
        ("A cat.\nA ho@@ use.\n", "line 2: the text is split into subwords"),
        ("▁A ▁c at .\n", "split into subwords"),
        (TSV, "has columns"),
    ],
    ids=range(4),
)
def test_markup_subwords_and_columns_raise(write_file, text, message):
    with pytest.raises(UserError, match=message):
        list(read_side(write_file("a.en", text), "target"))


def test_an_isolated_mark_or_tab_is_text(write_file):
    lines = ["<b>Hi</b>", "Mail me@@ home.", "A\ttab.", *(target for _, target in NUMBERED_PAIRS)]
    assert list(read_side(write_file("a.en", "\n".join(lines)), "target")) == lines


def test_trailing_blank_lines_of_one_side_are_ignored(write_file):
    files = [write_file("a", "eins\nzwei\n\n \n"), write_file("b", "one\ntwo")]
    assert list(read_pairs(files)) == [("eins", "one"), ("zwei", "two")]


@pytest.mark.parametrize(
    "line", ['"text"', '["a", 1]', '{"a": "b"}', "['a']", '["\\ud800"]', "[" * 9999], ids=range(6)
)
def test_invalid_paraphrases_raise_with_the_line_number(write_file, line):
    with pytest.raises(UserError, match="line 2: not a JSON list of strings"):
        list(read_paraphrases(write_file("e.jsonl", f'["fine"]\n{line}\n')))


WRITERS = {
    "a.csv": lambda rows: format_csv([DE_EN, *rows]),
    "b.csv": lambda rows: format_csv([DE_EN, *rows], delimiter=";"),
    "a.tsv": lambda rows: format_csv([DE_EN, *rows], delimiter="\t"),
    "b.tsv": lambda rows: format_tsv(
        [DE_EN, *([normalize_text(f"So {cell}") for cell in row] for row in rows)]
    ),
    "a.jsonl": lambda rows: format_jsonl({"de": source, "en": target} for source, target in rows),
    "a.tmx": format_tmx,
}


def generate_rows(rng):
    def generate_sentence():
        # A TSV cell with both is indistinguishable from two rows with literal quotes.
        letters = 'abü語😀  ""\',;|\\<&{' + rng.choice("\t\n")
        return "".join(rng.choices(letters, k=rng.randrange(12))) + "x."

    return [(generate_sentence(), generate_sentence()) for _ in range(rng.randrange(1, 9))]


@pytest.mark.parametrize("name", WRITERS)
def test_random_pairs_round_trip_through_the_standard_writers(write_file, name):
    rng = random.Random(0)
    prefix = "So " if name == "b.tsv" else ""
    for number in range(100):
        rows = generate_rows(rng)
        expected = [tuple(normalize_text(prefix + cell) for cell in row) for row in rows]
        assert list(read_pairs([write_file(f"{number}{name}", WRITERS[name](rows))])) == expected


@pytest.mark.parametrize("name", [*WRITERS, "a.tsv.gz", "a.tsv.xz", "e.jsonl"])
def test_a_randomly_corrupted_file_yields_text_or_raises_user_error(write_file, name):
    rng = random.Random(0)
    writers = WRITERS | {"e.jsonl": format_jsonl}
    compress = {".gz": gzip.compress, ".xz": lzma.compress}.get(name[-3:], bytes)
    error_count = 0
    for number in range(100):
        content = bytearray(compress(writers.get(name, format_tsv)(generate_rows(rng)).encode()))
        for _ in range(rng.randrange(1, 4)):
            start = rng.randrange(len(content) + 1)
            noise = rng.choices(b'\0\t\n\r",;<>[]{}:\\\xff1a', k=rng.randrange(3))
            content[start : start + rng.randrange(9)] = noise
        path = write_file(f"{number}{name}", bytes(content))
        try:
            rows = list(read_paraphrases(path) if name == "e.jsonl" else read_pairs([path]))
        except UserError as error:
            assert name in str(error)
            error_count += 1
        else:
            assert all(
                cell == normalize_text(cell.encode().decode()) for row in rows for cell in row
            )
    assert error_count > 5
