"""Translates streams of lines with any engine, through the text layer."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Protocol

from conmt_fast.runtime.console import logger
from conmt_fast.text.engine import Engine
from conmt_fast.text.faults import Fault
from conmt_fast.text.layer import CHUNK_LINES, TextConfig, TextLayer, Translation


class SearchSettings(Protocol):
    @property
    def beam_size(self) -> int: ...


class LineReader(TextLayer):
    def log_warnings(self) -> None:
        """Log the faults since the last call."""
        for message in self.pop_warnings():
            logger.warning(message)


class TextTranslator(Engine):
    """A subclass implements the methods of `Engine`."""

    def __init__(self, text_config: TextConfig, search: SearchSettings) -> None:
        self.text_config = text_config
        self.checker = text_config.create_checker()
        self.search = search

    def create_line_reader(self) -> LineReader:
        return LineReader(self, self.text_config, self.checker)

    def translate_n_best(self, lines: Iterable[str], count: int) -> Iterator[list[Translation]]:
        """Yield up to `count` distinct translations per line, best first."""
        reader = self.create_line_reader()
        for chunk in batched(lines, CHUNK_LINES):
            results = reader.translate(chunk, count)
            reader.log_warnings()
            yield from results

    def translate(self, lines: Iterable[str]) -> Iterator[str]:
        """Yield one translation per line. An empty line stays empty."""
        return (n_best[0].text for n_best in self.translate_n_best(lines, count=1))

    def translate_quietly(
        self, lines: Iterable[str], faults: dict[str, list[Fault]] | None = None
    ) -> list[str]:
        """Translate without warnings. `faults` receives them instead, by the line's text."""
        translations = []
        for chunk in batched(lines, CHUNK_LINES):
            layer = self.create_line_reader()
            translations += [n_best[0].text for n_best in layer.translate(chunk)]
            if faults is not None:
                for number, fault in layer.faults:
                    faults.setdefault(chunk[number - 1], []).append(fault)
        return translations
