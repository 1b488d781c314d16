"""Builds the text layer's config from a pair of languages and a glossary file."""

from pathlib import Path

from conmt_fast.data.languages import find_language, get_base_code
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.readers.corpora import read_pairs
from conmt_fast.inference.config import InferenceConfig
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.layer import Language, TextConfig
from conmt_fast.text.normalization import normalize_source
from conmt_fast.text.number_words import list_number_words


def _describe_language(name: str | None) -> Language:
    """A list of several source languages, such as `de,fr`, has no single number format."""
    names = {text.strip() for text in (name or "").split(",")}
    language = find_language(names.pop()) if len(names) == 1 else None
    if language is None:
        return Language()
    code = get_base_code(str(language))
    locale = f"{code}_{language.territory}" if language.territory else code
    return Language(locale, list_number_words(code))


def read_glossary(path: str, languages: Languages) -> tuple[tuple[str, str], ...]:
    targets: dict[str, str] = {}
    for source, target in read_pairs([Path(path)], languages):
        source = normalize_source(source)
        if bool(source) != bool(target):
            raise UserError(
                f"{path}: the term {source or target!r} has no counterpart; "
                "give a source term and a target term on each row"
            )
        if source and targets.setdefault(source, target) != target:
            raise UserError(
                f"{path}: {source!r} has the target terms {targets[source]!r} and {target!r}; "
                "keep one of these rows"
            )
    if not targets:
        raise UserError(f"{path} has no terms; give a source term and a target term on each row")
    return tuple(targets.items())


def create_text_config(languages: Languages, glossary: str | None = None) -> TextConfig:
    """Return the fields that do not depend on a model. `glossary` is a table's path."""
    terms = () if glossary is None else read_glossary(glossary, languages)
    source, target = map(_describe_language, languages)
    return TextConfig(source, target, glossary=terms)


def create_model_text_config(
    languages: Languages,
    config: InferenceConfig,
    max_source_tokens: int,
    glossary: str | None = None,
) -> TextConfig:
    return create_text_config(languages, glossary)._replace(
        splitter_language=config.language,
        sentences_per_segment=config.sentences_per_segment,
        sentence_final_words=config.sentence_final_words,
        copies_unknown_words=config.can_copy,
        copies_bytes=config.can_copy and not config.writes_unknown,
        spaces=config.spaces,
        max_source_tokens=max(max_source_tokens, 1),
    )
