"""The translation directions that a pretrained model's files list."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from conmt_fast.config.options import PretrainedOptions
from conmt_fast.data.languages import get_english_name, is_language_code, is_variety_of
from conmt_fast.data.tokenizers.pretrained import get_language_codes, get_target_tags

_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
_CODE = re.compile(r"[a-z]{2,3}")
_START_KEYS = ("decoder_start_token_id", "forced_bos_token_id")


class Direction(NamedTuple):
    source: str | None  # None stands for any language
    target: str | None

    def describe(self) -> str:
        source, target = (get_english_name(code) if code else "its languages" for code in self)
        return f"{source} to {target}"

    def covers(self, options: PretrainedOptions) -> bool:
        sides = zip((options.source_lang, options.target_lang), self, strict=True)
        return all(
            not (language and code) or is_variety_of(language, code) for language, code in sides
        )


def _parse_marian_languages(text: str | None) -> list[str | None]:
    """Parse `de` or `de+nl`. A group, such as `mul` or `ROMANCE`, does not list its members."""
    codes = (text or "").split("+")
    return [*codes] if all(_CODE.fullmatch(c) and is_language_code(c) for c in codes) else [None]


def list_directions(
    config: Mapping[str, Any], generation_config: Mapping[str, Any], tokenizer: Any
) -> list[Direction]:
    """Each config holds the entries of its JSON file."""
    if codes := get_language_codes(tokenizer):  # a model with one target starts from its code
        token_ids = [item.get(key) for item in (config, generation_config) for key in _START_KEYS]
        find_id = getattr(tokenizer, "get_lang_id", tokenizer.convert_tokens_to_ids)
        return [Direction(None, c.partition("_")[0]) for c in codes if find_id(c) in token_ids]
    if tasks := config.get("task_specific_params"):
        return [Direction(task[1], task[2]) for task in map(_TASK.fullmatch, tasks) if task]
    sources, targets = (
        _parse_marian_languages(getattr(tokenizer, name, None))
        for name in ("source_lang", "target_lang")
    )
    if get_target_tags(tokenizer):  # they list the targets
        targets = [None]
    return [Direction(source, target) for source in sources for target in targets]


def is_listed(directions: list[Direction], options: PretrainedOptions) -> bool:
    """A model that lists no directions may have any."""
    return not directions or any(direction.covers(options) for direction in directions)


def clear_directions(config: Any, tokenizer: Any) -> None:
    """Remove the list from a model that is trained in another direction.

    An export replaces generation_config.json.
    """
    config.task_specific_params = None
    for name in ("source_lang", "target_lang"):
        if hasattr(tokenizer, name):
            setattr(tokenizer, name, None)
    if get_language_codes(tokenizer):
        config.decoder_start_token_id = tokenizer.eos_token_id
