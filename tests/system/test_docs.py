"""Runs the manual's examples as written, on a few sentences and with a tiny random T5."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from conmt_fast import __main__, api
from conmt_fast.pipeline.run_directory import RunDirectory

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT_RUN_OPTIONS = {"max_steps": 2, "width": 32}
SKIPPED_COMMANDS = ("pip install", "make ", "python benchmarks/", "python -m conmt_kernels.bench")


def read_code_blocks(page):
    """Return each block's language and code."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def get_file_name(code):
    """Return the path in a first line such as `# my_sampler.py`, or None."""
    match = re.match(r"# (\S+\.py)", code)
    return match and match[1]


def read_examples(page):
    """Return the runnable blocks. Extensions of the package have their own tests."""
    return [
        (language, code)
        for language, code in read_code_blocks(page)
        if language in ("sh", "python") and not code.startswith("# conmt_fast/")
    ]


@pytest.fixture(scope="module")
def input_directory(texts, tmp_path_factory):
    """The files and runs that the pages assume."""
    pytest.importorskip("transformers")
    import pretrained_factories

    directory = tmp_path_factory.mktemp("manual")

    def copy_lines(name, source_name, line_range):
        lines = (texts / source_name).read_text().splitlines(keepends=True)[line_range]
        (directory / name).write_text("".join(lines))

    for side in ("de", "en"):
        copy_lines(f"train.{side}", f"train.{side}", slice(20))
        copy_lines(f"new.{side}", f"train.{side}", slice(20, 40))
        for name in ("valid", "test", "newstest2013", "newstest2014"):
            copy_lines(f"{name}.{side}", f"valid.{side}", slice(2))
    for name in ("more.en", "a.out", "reworded.out", "french.en"):
        copy_lines(name, "valid.en", slice(2, 4))
    for name in ("test.reworded.de", "french.fr"):
        copy_lines(name, "valid.reworded.de", slice(2))
    for name in ("logs.en", "corrected.en"):
        copy_lines(name, "train.en", slice(20))
    (directory / "typed.en").write_text((directory / "corrected.en").read_text().lower())
    pretrained_factories.save("t5", directory / "t5", texts)
    (directory / "google-t5").mkdir()
    (directory / "t5").rename(directory / "google-t5/t5-small")
    files = [directory / "train.de", directory / "train.en"]
    api.train(train=files, out=directory / "runs/de-en", **SHORT_RUN_OPTIONS)
    shutil.copytree(directory / "runs/de-en", directory / "runs/plain")
    return directory


def run_shell_line(line, monkeypatch):
    if "--train" in line or "--source-text" in line:
        line += " --max-steps 2" if "--pretrained" in line else " --max-steps 2 --width 32"
    if line.startswith("conmt ") and " < " not in line:
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        __main__.dispatch_command()
    else:
        line = re.sub(r"--nproc-per-node \d+", "--nproc-per-node 1 --local-addr 127.0.0.1", line)
        subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", list(filter(read_examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    Path("recipes").symlink_to(ROOT / "recipes")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", list(sys.path))
    train = api.train
    monkeypatch.setattr(api, "train", lambda **options: train(**options, **SHORT_RUN_OPTIONS))
    if "--out runs/de-en" in page.read_text():
        shutil.rmtree("runs/de-en")

    examples, namespace = read_examples(page), {}
    for language, code in examples:
        if language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                run_shell_line(line, monkeypatch)
        elif file_name := get_file_name(code):
            Path(file_name).write_text(code)
        else:
            exec(code, namespace)
    commands = "".join(code for language, code in examples if language == "sh")
    expected_outputs = re.findall(r"(?:--out|--output|--report|>) (\S+)", commands)
    assert expected_outputs or namespace
    assert [name for name in expected_outputs if not Path(name).exists()] == []


def test_only_setup_and_benchmark_blocks_are_skipped():
    for page in PAGES:
        for language, code in read_code_blocks(page):
            assert language in ("sh", "python", "bash", "text"), page.name
            if language == "bash" and "#SBATCH" not in code:  # test_distributed.py runs that one
                lines = code.replace("\\\n", "").splitlines()
                assert all(line.startswith(SKIPPED_COMMANDS) for line in lines), page.name


def install_extension(registry_name, directory):
    """Copy the package into `directory`, and add architecture.md's example for `registry_name`."""
    package = shutil.copytree(ROOT / "conmt_fast", directory / "conmt_fast")
    page = ROOT / "docs/architecture.md"
    instruction = rf"Add\s+`([^`]*)`\s+at\s+the\s+start\s+of\s+`{registry_name}`"
    entry = re.search(instruction, page.read_text())
    module_path = re.search(r"(conmt_fast[\w.]*):", entry[1])[1].replace(".", "/") + ".py"
    (code,) = (code for _, code in read_code_blocks(page) if get_file_name(code) == module_path)
    (directory / module_path).write_text(code)
    registry = package / "config/registry.py"
    pattern = rf"(?m)^{registry_name} = .$"
    registry.write_text(re.sub(pattern, rf"\g<0>\n    {entry[1]}", registry.read_text()))


def run_training(directory, texts, flags):
    """Train with the copy of the package in `directory`, and return the run."""
    flags += f" --train {texts}/train.de {texts}/train.en --out run --max-steps 3"
    flags += f" --equivalents {texts}/train.equivalents.jsonl --pool-size 1"
    command = [sys.executable, "-m", "conmt_fast.train", *flags.split()]
    subprocess.run(command, cwd=directory, check=True)
    return RunDirectory(directory / "run")


@pytest.mark.slow
def test_example_method_trains(texts, tmp_path):
    install_extension("METHODS", tmp_path)
    flags = "--method agreement --width 32 --dropout 0 --slip-rate 0 --base-slip-rate 0"
    *_, last = (row for row in run_training(tmp_path, texts, flags).read_metrics() if "loss" in row)
    assert last["L_W"] > 1e-5  # without dropout, it would be 0 if xᵢ were x
    assert last["loss"] == pytest.approx(last["L_N"] + 1.25 * last["L_W"])


@pytest.mark.slow
def test_example_plan_trains_only_the_decoder(input_directory, texts, tmp_path):
    install_extension("PLANS", tmp_path)
    run = run_training(tmp_path, texts, f"--init {input_directory}/runs/de-en")
    before, after = (load_file(run.get_checkpoints(stage).final) for stage in ("base", "meta"))
    changed = {name.split(".")[0] for name in before if not before[name].equal(after[name])}
    assert changed == {"decoder"}


def test_meta_step_example_learns_the_synonyms(capsys):
    runpy.run_path(str(ROOT / "examples/meta_step.py"))
    baseline, caml = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert baseline < 30 and caml > 90


def test_option_reference_is_current():
    expected = runpy.run_path(str(ROOT / "scripts/option_reference.py"))["format_page"]()
    assert (ROOT / "docs/options.md").read_text() == expected + "\n"


def test_links_resolve():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                titles = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in anchors, (page.name, target, anchor)
