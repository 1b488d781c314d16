"""The audit's failure counts, baselines, segments, gate and verdict, for known systems."""

import gzip
import html
import json
import math
import re
import shlex
import time
import unicodedata
from pathlib import Path

import pytest
import sacrebleu

from conmt_fast import __version__, api, evaluate
from conmt_fast.evaluation.comparison import list_key_names
from conmt_fast.evaluation.failures import FAILURE_KINDS
from conmt_fast.evaluation.requirements import flatten_results
from conmt_fast.runtime.errors import UserError

PAIRS = [
    ("Meine Schwester arbeitet im Krankenhaus.", "My sister works at the hospital."),
    ("Der Zug fährt um 18:30 vom Bahnhof ab.", "The train leaves the station at 18:30."),
    ("Wir haben gestern Abend lange geredet.", "We talked for a long time last night."),
    ("Kannst du bitte das Fenster schließen?", "Can you close the window, please?"),
    ("Die Straße vor dem Haus ist gesperrt.", "The road in front of the house is closed."),
    ("Morgen beginnt endlich unser Urlaub.", "Our holiday finally starts tomorrow."),
    ("Er hat seinen Schlüssel wieder verloren.", "He has lost his key again."),
    ("Das Essen in diesem Lokal schmeckt gut.", "The food in this restaurant tastes good."),
]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
CIPHER = "tr a-zA-Z n-za-mN-ZA-M"  # no check can tell its output from a translation
BLANK = "sed 's/.*//'"


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.de").write_text("\n".join(SOURCES))
    Path("a.en").write_text("\n".join(TARGETS))


@pytest.fixture
def run_audit(capsys):
    def run(command, flags="--stress"):
        evaluate.main(["--command", command, "--source=a.de", "--json", *shlex.split(flags)])
        return json.loads(capsys.readouterr().out)

    return run


def read_records(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def read_report_text(path="r.html"):
    body = Path(path).read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


@pytest.mark.parametrize(
    "command, kind",
    [
        (BLANK, "blank"),
        (f"{CIPHER} | sed 's/.*/& & &/'", "repeated"),
        ("sed 's/.*/The service is unavailable, so try again later./'", "repeated"),
        ("cat", "untranslated"),
        (f"{CIPHER} | cut -d' ' -f1-2", "truncated"),
    ],
)
def test_failures_are_counted_and_lead_the_report(command, kind, run_audit):
    results = run_audit(command, "--stress --report r.html")
    expected = {name: 100 * (name in (kind, "failed")) for name in ("failed", *FAILURE_KINDS)}
    assert results["failures"] == expected
    assert results["stress"]["lower"].items() >= expected.items()
    opening = "The model fails on clean text 8 of the model's 8 translations of clean text fail"
    assert read_report_text().startswith(f"{opening} (100.0% {kind})")


def test_failures_of_translation_files_need_no_reference(capsys):
    Path("out").write_text("\n".join(["", SOURCES[1], *TARGETS[2:]]))
    evaluate.main(["--translations=out", "--source=a.de", "--json"])
    failures = json.loads(capsys.readouterr().out)["failures"]
    assert (failures["blank"], failures["untranslated"], failures["failed"]) == (12.5, 12.5, 25)


@pytest.mark.slow
def test_one_sentence_has_a_wide_interval_and_no_significant_difference(run_audit, capsys):
    Path("a.de").write_text(SOURCES[0])
    flags = ["--stress", "--reference=a.de", "--baseline-command", BLANK]
    results = run_audit("cat", shlex.join(flags))
    for row in (results["stress"]["lower"], results["stress"]["all slips"]):
        assert row["intervals"]["bleu"] is None and row["intervals"]["changed"] > 39
        assert set(row["p_values"].values()) == {1}
    assert results["intervals"]["bleu"] is None
    evaluate.main(["--command=cat", "--source=a.de", *flags])
    table = capsys.readouterr().out
    assert "100.0 [20.7, 100.0] 1/1" in table and "± 0.0" not in table


def test_lowercase_applies_to_every_metric(run_audit):
    upper = [text.upper() for text in TARGETS]
    scores = api.score([TARGETS, upper], [upper], lowercase=True)
    assert scores[:5] == pytest.approx([100] * 5)
    rows = run_audit("cat", "--stress --lowercase")["stress"]
    assert [rows[name]["changed"] for name in ("lower", "title", "capitals")] == [0, 0, 0]


def test_stress_keeps_the_warnings_about_the_source(example_run, capsys):
    Path("a.de").write_text("Auto\nAuto Haus𐐷\n" + "Auto " * 260)
    flags = [str(example_run[0]), "--source=a.de", "--beam=1", "--json"]
    evaluate.main([*flags, "--reference=a.de"])
    expected = re.findall(r".* of the translations .*", capsys.readouterr().err)
    assert any("line 3" in message and "maximum length" in message for message in expected)
    evaluate.main([*flags, "--stress", "--segments=s.jsonl"])
    assert re.findall(r".* of the translations .*", capsys.readouterr().err) == expected
    assert {"kind": "overlong", "text": ""} in read_records("s.jsonl")[2]["warnings"]
    evaluate.main([*flags, "--stress", "--baseline=s.jsonl", "--report=r.html"])
    rows = json.loads(capsys.readouterr().out)["stress"].values()
    assert {value for row in rows for value in row["differences"].values()} == {0}
    assert f"conmt train --init {example_run[0]} --source-text a.de --out" in read_report_text()


def test_each_row_has_its_difference_from_a_baseline_command(run_audit):
    flags = f"--stress --report r.html --baseline-command '{CIPHER} | sed /^Z/s/.*//'"
    results = run_audit(CIPHER, flags)
    for name, row in results["stress"].items():
        expected = row["blank"] - results["baseline"]["stress"][name]["blank"]
        assert row["differences"]["blank"] == expected
    assert results["stress"]["clean"]["differences"]["blank"] == -25  # "Meine" and "Morgen"
    assert results["stress"]["clean"]["p_values"]["blank"] == pytest.approx(0.5)
    with pytest.raises(UserError, match="--baseline-command exited with status 1"):
        run_audit(CIPHER, "--baseline-command false")


@pytest.mark.parametrize(
    "command, baseline, expected",
    [
        (CIPHER, BLANK, "The model is better than the baseline"),
        (CIPHER, "cat", "The model is better than the baseline"),
        (BLANK, CIPHER, "The model fails on clean text"),
        (CIPHER, f"{CIPHER} | tr A-Z a-z", "The model is worse than the baseline"),
        (CIPHER, CIPHER, "The two systems do not differ significantly"),
    ],
)
def test_verdict_never_favors_output_that_fails(command, baseline, expected, capsys):
    flags = ["--source=a.de", "--stress", "--command", command, "--baseline-command", baseline]
    evaluate.main(flags)
    assert f"Verdict: {expected}." in capsys.readouterr().out


def test_segments_have_each_sentence_with_its_scores(run_audit):
    command = "sed 's/Haus/\u2028/; s/^Er .*//'"
    results = run_audit(command, "--stress --reference a.en --segments s.jsonl")
    records = read_records("s.jsonl")
    for name, row in results["stress"].items():
        group = [record for record in records if record["row"] == name]
        if name != "all slips":
            assert len(group) == row["sentences"]
            for kind in FAILURE_KINDS:
                assert sum(kind in r["failures"] for r in group) == row["counts"][kind]["count"]
    assert [record["source"] for record in records[:8]] == SOURCES
    for record in (record for record in records if record["row"] in ("clean", "typo")):
        arguments = record["translation"], [TARGETS[record["sentence"] - 1]]
        assert record["scores"]["bleu"] == pytest.approx(sacrebleu.sentence_bleu(*arguments).score)
        assert record["scores"]["chrf"] == pytest.approx(sacrebleu.sentence_chrf(*arguments).score)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: "\n".join(reversed(text.splitlines())).encode(),
        lambda text: re.sub(r'"sentence": \d+', r"\g<0>.0", text).encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_saved_segments_equal_the_command_as_a_baseline(resave, run_audit):
    baseline = f"{CIPHER} | sed /^Z/s/.*//"
    run_audit(baseline, "--stress --segments s.jsonl")
    Path("s.jsonl").write_bytes(resave(Path("s.jsonl").read_text()))
    Path("a.de").write_text(unicodedata.normalize("NFD", "\n".join(SOURCES)))
    for flags in ("--stress", "--reference a.en"):
        expected = run_audit("cat", f"{flags} --baseline-command '{baseline}'")
        assert run_audit("cat", f"{flags} --baseline s.jsonl") == expected


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda lines: lines[:8], "lacks the row typo; save the baseline again with --stress"),
        (lambda lines: lines[1:], "lacks sentence 1 of the row clean"),
        (lambda lines: [lines[0].replace("Meine", "Deine")], "line 1: .* has another source"),
        (lambda lines: [*lines, lines[0].replace("Zrvar", "x")], "has a second translation"),
        (lambda lines: [lines[0], lines[1][:50]], "line 2: not one JSON object"),
        (lambda lines: TARGETS, "line 1: .* use --baseline-translations"),
        (lambda lines: ['{"row": "clean", "sentence": 1}'], '"translation" is missing'),
        (lambda lines: [lines[0].replace('ings": null', 'ings": [1]')], '"warnings" is not'),
    ],
)
def test_unusable_segments_are_rejected_before_translating(edit, message, run_audit):
    run_audit(CIPHER, "--stress --segments s.jsonl")
    Path("s.jsonl").write_text("\n".join(edit(Path("s.jsonl").read_text().splitlines())))
    with pytest.raises(UserError, match=message):
        run_audit("false", "--stress --baseline s.jsonl")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--segments a.de", "is an input too"),
        ("--segments a.en --baseline a.en", "is an input too"),
        ("--segments a.en --typed a.de a.en", "is an input too"),
        ("--segments out --report ./out", "name two files"),
        ("--baseline a.en --baseline-command cat", "give one baseline"),
        ("--stress --require stress.typo.chnged<=1", "did you mean stress.typo.changed"),
        ("--require stress.typo.changed<=1", "needs --stress"),
        ("--stress --require stress.typo.drop<=1", "needs --reference"),
        ("--stress --require stress.typed.changed<=1", "needs --typed"),
        ("--stress --require stress.typo.p_values.changed<=1", "needs a baseline"),
    ],
)
def test_bad_flags_are_rejected_before_translating(flags, message, run_audit):
    with pytest.raises(UserError, match=message):
        run_audit("false", flags)


@pytest.mark.parametrize(
    "key, message",
    [("stress.changed", "unknown key"), ("stress.clean.changed", "is null"), ("stress", "unknown")],
)
def test_key_without_a_number_is_a_usage_error(key, message, run_audit):
    with pytest.raises(UserError, match=message):
        run_audit("cat", f"--stress --require {key}<=100 --require failures.failed<=0")


def test_unmet_requirement_exits_with_3_after_writing_the_outputs(command, run_audit):
    met = ["--require", "stress.all slips.blank>=100", "--require", "stress.typo.changed<=0"]
    results = run_audit(BLANK, shlex.join(["--stress", *met]))
    assert [requirement["met"] for requirement in results["requirements"]] == [True, True]
    flags = ["--command", BLANK, "--source=a.de", "--stress", "--json", *met]
    flags += ["--require", "failures.failed<=5"]
    result = command("evaluate", *flags)
    assert result.returncode == 3
    assert "Requirement NOT met: failures.failed<=5 (the value is 100)" in result.stderr
    assert json.loads(result.stdout)["stress"] == results["stress"]
    with pytest.raises(SystemExit, match="3"):
        evaluate.main([*flags, "--report=r.html"])
    assert read_report_text().startswith("The model does not meet 1 of 3 requirements")


def test_requirement_names_a_language_by_its_file(capsys):
    flags = ["--translations", "a.en", "a.de", "--reference=a.en", "--per-language"]
    evaluate.main([*flags, "--require=languages.a.en.bleu>=100", "--require=bleu<=60"])
    with pytest.raises(SystemExit, match="3"):
        evaluate.main([*flags, "--require=languages.a.de.bleu>=50"])


def write_typed_files():
    Path("typed.de").write_text("\n".join(SOURCES * 3).lower())
    Path("clean.de").write_text("\n".join(SOURCES * 3))


@pytest.mark.slow
def test_every_number_in_the_json_can_be_required(run_audit):
    write_typed_files()
    Path("terms.tsv").write_text("Zug\ttrain\n")
    flags = "--source a.de typed.de --reference a.en --glossary terms.tsv --baseline-command cat"
    Path("a.de").write_text("\n".join(SOURCES * 3))
    Path("a.en").write_text("\n".join(TARGETS * 3))
    results = run_audit(CIPHER, f"{flags} --typed typed.de clean.de --report r.html")
    numbers = {key: value for key, value in flatten_results(results) if type(value) in (int, float)}
    assert all(map(math.isfinite, numbers.values()))
    assert {name for key in numbers for name in key.split(".")} <= list_key_names(2).keys()
    assert {"stress.typed.changed", "stress.wording 2.p_values.bleu", "term_count"} < numbers.keys()


def test_api_takes_typing_errors_segments_and_baselines(run_audit):
    write_typed_files()
    expected = run_audit("cat", "--typed typed.de clean.de")["stress"]
    options = {"typed": ("typed.de", Path("clean.de")), "source_lang": "de"}
    assert api.audit(list, [SOURCES], segments="s.jsonl", **options) == expected
    typed = [record["source"] for record in read_records("s.jsonl") if record["row"] == "typed"]
    assert typed == [text.lower() for text in SOURCES]
    for baseline in (list, "s.jsonl"):
        rows = api.audit(lambda texts: [""] * len(texts), [SOURCES], baseline=baseline, **options)
        assert rows["clean"]["differences"]["untranslated"] == -100
        assert rows["clean"]["p_values"]["blank"] == pytest.approx(2 / 2**8)
    for name in ("typed", "baseline"):
        with pytest.raises(UserError, match=f"{name} must be"):
            api.audit(list, [SOURCES], **{name: "missing"})


def test_report_records_its_inputs_and_quotes_its_commands(capsys):
    name = "my <b> $(logs)'s.de"
    Path("a.de").rename(name)
    evaluate.main(["--command", CIPHER, "--source", name, "--stress", "--report=r.html"])
    page, text = Path("r.html").read_text(), read_report_text()
    train, audit = (shlex.split(html.unescape(c)) for c in re.findall("<pre>(.*?)</pre>", page))
    assert train[:6] == ["conmt", "train", "--pretrained", "MODEL", "--source-text", name]
    assert {CIPHER, name, train[-1]} < set(audit)
    assert "<b>" not in page
    for expected in (f"{name} (8 sentences)", __version__, time.strftime("date %Y-"), "beam"):
        assert expected in text
    assert all(f'<td dir="auto">{term}</td>' in page for term in ("slip", *FAILURE_KINDS))
