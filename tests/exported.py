"""Runs an export's inference.py."""

import runpy

from conmt_fast import export


def load_translator(directory, **options):
    return runpy.run_path(str(directory / "inference.py"))["Translator"](**options)


def translate_lines(directory, lines, beam=1):
    return load_translator(directory, beam=beam).translate(lines)


def export_run(run, to, out):
    export.main([str(run), "--to", to, "--out", str(out)])
    return out
