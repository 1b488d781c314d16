"""`conmt COMMAND ...` is `python -m conmt_fast.COMMAND ...`."""

import importlib
import sys
from pathlib import Path

from conmt_fast.cli.command import run_command
from conmt_fast.cli.parser import ArgumentParser

COMMANDS = ("train", "translate", "evaluate", "augment", "study", "export")


def dispatch_command() -> None:
    modules = {name: importlib.import_module(f"conmt_fast.{name}") for name in COMMANDS}
    summaries = (f"  {name:<11}{(m.__doc__ or '').splitlines()[0]}" for name, m in modules.items())
    parser = ArgumentParser("", "commands:\n" + "\n".join(summaries), "COMMAND [--help] ...")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = parser.parse(sys.argv[1:2] or ["--help"]).command
    sys.path.append(str(Path.cwd()))  # as with `python -m`, for --sampler
    modules[name].main(sys.argv[2:])


def main() -> None:
    run_command(dispatch_command)


if __name__ == "__main__":
    main()
