"""`evaluate` on translation files, and its HTML report in a real browser."""

import json
import re
import shutil
import subprocess
import unicodedata

import pytest
import sacrebleu

from conmt_fast import api, evaluate
from conmt_fast.runtime.errors import UserError

INJECTION = '</td><script>alert(1)</script><img src=x onerror="alert(2)"> [bold]$x^2$ &amp;'
TEXTS = {
    "reference": ["the cat sat on the mat", "we walked home in the rain", INJECTION],
    "a": ["the cat sat on the mat", "we walked home in rain", INJECTION],
    "b": ["the cat sat on the mat", "we went home in rain", f"{INJECTION} \u202eagain"],
    "<b>c": ["a cat sat on a mat", "we ran", "no"],
}


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in TEXTS.items():
        (tmp_path / name).write_text("\n".join(lines))
    return "--translations a b --baseline-translations <b>c <b>c --reference reference".split()  # noqa: SIM905


def test_translation_files_are_scored(flags, capsys):
    evaluate.main([*flags, "--json"])
    scores = json.loads(capsys.readouterr().out)
    expected = sacrebleu.corpus_bleu(TEXTS["a"] + TEXTS["b"], [TEXTS["reference"] * 2]).score
    assert (scores["bleu"], scores["identical"]) == pytest.approx((expected, 100 / 3))
    assert (scores["baseline"]["identical"], scores["synthetic"]) == (100, False)
    assert scores["p_values"]["bleu"] < 0.05


def test_each_language_is_scored_separately(flags, capsys):
    evaluate.main([*flags[:3], *flags[-2:], "--per-language", "--json"])
    scores = json.loads(capsys.readouterr().out)
    expected = {n: sacrebleu.corpus_bleu(TEXTS[n], [TEXTS["reference"]]).score for n in "ab"}
    assert {n: s["bleu"] for n, s in scores["languages"].items()} == pytest.approx(expected)
    assert scores["bleu"] == pytest.approx(sum(expected.values()) / 2)


def test_text_is_scored_without_normalization_as_in_sacrebleu(tmp_path, capsys):
    references = ["un caf\u00e9 au lait tr\u00e8s sucr\u00e9", "यह \u095bरूर एक \u095eिल्म है"]
    translations = [unicodedata.normalize("NFD", text) for text in references]
    (tmp_path / "r").write_text("\n".join(references))
    (tmp_path / "t").write_text("\n".join(translations))
    evaluate.main([f"--translations={tmp_path}/t", f"--reference={tmp_path}/r", "--json"])
    expected = sacrebleu.corpus_bleu(translations, [references]).score
    assert expected < 30
    assert json.loads(capsys.readouterr().out)["bleu"] == pytest.approx(expected)
    assert api.score([translations], [references]).bleu == pytest.approx(expected)


def test_sgml_and_subwords_raise_user_error(flags, tmp_path):
    (tmp_path / "r.sgm").write_text('<refset setid="news">\n<seg id="1">a cat</seg>\n</refset>')
    with pytest.raises(UserError, match=r"r\.sgm, line 1: SGML"):
        evaluate.main([*flags, "--reference", "r.sgm"])
    with pytest.raises(UserError, match="split into subwords"):
        api.score([["the c@@ at"]], [["the cat"]])


def test_references_are_read_from_a_table(flags, tmp_path, capsys):
    rows = [f"{reference}\tder Satz {n}" for n, reference in enumerate(TEXTS["reference"])]
    (tmp_path / "test.tsv").write_text("\n".join(["en\tde", *rows]))
    evaluate.main(["--translations=a", "--reference=test.tsv", "--target-lang=en", "--json"])
    expected = sacrebleu.corpus_bleu(TEXTS["a"], [TEXTS["reference"]]).score
    assert json.loads(capsys.readouterr().out)["bleu"] == pytest.approx(expected)


def test_report_never_overwrites_an_input(flags):
    with pytest.raises(UserError, match="is an input too"):
        evaluate.main([*flags, "--report", "reference"])


def test_browser_renders_figures_and_escaped_markup(flags, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs chromium")
    image = pytest.importorskip("matplotlib.image")
    evaluate.main([*flags, "--report", "report.html"])
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    options += " --window-size=1100,1600 --screenshot=page.png --user-data-dir=profile"
    command = [browser, *options.split(), (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout

    tags = re.findall(r"<([a-z0-9]+)", dom)
    assert (tags.count("script"), tags.count("b"), tags.count("img")) == (0, 0, 2)
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in dom
    assert "&amp;amp;" in dom and "\u202e" not in dom
    assert "we <mark>went</mark> home" in dom
    assert not re.search(r'(src|href)="(?!data:)', dom)
    pixels = (image.imread(tmp_path / "page.png")[..., :3] * 255).round()
    for color in ((0x1F, 0x63, 0xB5), (0xC8, 0x64, 0x1B)):  # the two systems' bars
        assert (pixels == color).all(-1).sum() > 1000
