"""The rules of docs/architecture.md."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from textwrap import dedent

from conmt_fast.__main__ import COMMANDS
from conmt_fast.config import registry

ROOT = Path(__file__).parents[2]
SOURCES = [
    *(ROOT / "conmt_fast").rglob("*.py"),
    *(ROOT / "kernels/conmt_kernels").rglob("*.py"),
]


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("kernels", "__init__"))


MODULES = {get_module_name(path): ast.parse(path.read_text()) for path in SOURCES}
TRAINER = {name: tree for name, tree in MODULES.items() if name.startswith("conmt_fast.")}


def list_imports(tree):
    """Yield the imported modules, including those imported inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                qualified_name = f"{node.module}.{alias.name}"
                yield qualified_name if qualified_name in MODULES else node.module


def read_documented_order():
    """Return each package's row index in the table of docs/architecture.md."""
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.split("## The trainer")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {
        name: row_index
        for row_index, cell in enumerate(cells)
        for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)
    }


def find_importers(names):
    """Return the trainer's packages that import any of `names`."""
    return {
        module.split(".")[1]
        for module, tree in TRAINER.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and names & {alias.name for alias in node.names}
    }


def run_python(source):
    result = subprocess.run([sys.executable, "-c", dedent(source)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_imports_point_down_the_documented_order():
    order = read_documented_order()
    assert set(order) == {name.split(".")[1] for name in TRAINER}
    upward = [
        (name, imported)
        for name, tree in TRAINER.items()
        for imported in list_imports(tree)
        if imported in TRAINER and order[imported.split(".")[1]] < order[name.split(".")[1]]
    ]
    assert upward == []


def test_no_import_is_circular():
    graph = {name: set(list_imports(tree)) & TRAINER.keys() for name, tree in TRAINER.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TRAINER)
    packages = {}
    for name, imported in graph.items():
        package = name.split(".")[1]
        packages.setdefault(package, set()).update(
            {other.split(".")[1] for other in imported} - {package}
        )
    assert len(list(TopologicalSorter(packages).static_order())) == len(packages)


def test_no_file_tests_a_models_class():
    tested = [
        ast.unparse(node.args[1])
        for tree in TRAINER.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
    ]
    model_classes = r"Model\b|Transformer\b|MaskPredict|\b(Pretrained|SentencePiece)?Tokenizer"
    assert tested and not re.search(model_classes, " ".join(tested))


def test_only_the_models_and_the_pipeline_import_a_model_class():
    model_classes = {"BuiltInModel", "Transformer", "MaskPredict", "PretrainedModel"}
    assert find_importers(model_classes) <= {"models", "pipeline"}


def test_only_the_pipeline_and_the_entry_points_import_the_run_directory_or_all_options():
    entry_points = {"api", *COMMANDS}
    assert "pipeline" in find_importers({"RunDirectory"}) <= {"pipeline", *entry_points}
    # cli/ turns the fields of `TrainConfig` into the entry points' flags.
    assert find_importers({"TrainConfig"}) <= {"config", "pipeline", "cli", *entry_points}
    assert find_importers({"ResolvedConfig"}) <= {"config", "pipeline", *entry_points}


def test_only_the_migrations_mention_format_1():
    pattern = re.compile(r"format[\s_-]1\b|format_1_", re.IGNORECASE)
    paths = [path for path in SOURCES if pattern.search(path.read_text())]
    assert paths == [ROOT / "conmt_fast/pipeline/migrations.py"]


def test_help_does_not_import_torch():
    run_python("""
        import sys
        from conmt_fast.__main__ import COMMANDS, main

        for command in [[], *([name] for name in COMMANDS)]:
            sys.argv = ["conmt", *command, "--help"]
            try:
                main()
            except SystemExit as error:
                assert error.code == 0, error.code
            assert "torch" not in sys.modules, command
    """)


def test_importing_the_api_changes_neither_the_environment_nor_the_root_logger():
    run_python("""
        import logging, os
        import torch  # its own changes do not count

        def get_state():
            return dict(os.environ), logging.root.level, list(logging.root.handlers)

        for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "DISABLE_SAFETENSORS_CONVERSION"):
            os.environ.pop(name, None)  # a command in an earlier test may have set it
        before = get_state()
        import conmt_fast.api
        assert get_state() == before, os.environ.items() ^ before[0].items()
    """)


def test_nothing_branches_on_a_methods_name():
    compared = {
        (name, node.value)
        for name, tree in TRAINER.items()
        for comparison in ast.walk(tree)
        if isinstance(comparison, ast.Compare | ast.Dict | ast.Set | ast.Match)
        for node in ast.walk(comparison)
        if isinstance(node, ast.Constant) and node.value in registry.METHODS
    }
    assert {name for name, _ in compared} == {"conmt_fast.config.registry"}


def test_no_assert_has_a_side_effect():
    """`python -O` removes assertions, so they may call only pure functions."""
    pure_functions = {"isinstance", "len", "all", "any"}
    effects = [
        (name, node.lineno)
        for name, tree in MODULES.items()
        for statement in ast.walk(tree)
        if isinstance(statement, ast.Assert)
        for node in ast.walk(statement.test)
        if isinstance(node, ast.NamedExpr | ast.Await | ast.Yield)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) not in pure_functions)
    ]
    assert effects == []


def test_the_kernels_import_nothing_of_the_trainer():
    kernels = [tree for name, tree in MODULES.items() if name.startswith("conmt_kernels")]
    imported = {name.split(".")[0] for tree in kernels for name in list_imports(tree)}
    assert "torch" in imported
    assert "conmt_fast" not in imported
