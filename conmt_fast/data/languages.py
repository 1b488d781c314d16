"""Parsing and matching of language codes, language names and file suffixes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import langcodes
from langcodes import Language
from langcodes.data_dicts import MACROLANGUAGES

from conmt_fast.runtime.files import strip_compression_suffix

_MAX_VARIANT_DISTANCE = 7  # CLDR distance: up to 6 between regions, and from 8 between languages
_SOURCE_SUFFIX = "src"  # also the ISO 639-3 code of Logudorese Sardinian
# What the codes of pretrained models denote, where CLDR does not say so.
_SUBTAG_ALIASES = {
    "pob": "pt-BR",  # these three are OPUS's own
    "zhs": "zh-Hans",
    "zht": "zh-Hant",
    "pbt": "ps",  # these three are NLLB's only varieties of their macrolanguages
    "quy": "qu",
    "fuv": "ff",
    "Hang": "Kore",  # Korean's script, with or without occasional Han characters
}


def _parse_tag(code: str) -> Language | None:
    try:
        language = Language.get(code)
    except ValueError:
        return None
    return language if language.language else None


def _find_by_code(code: str) -> Language | None:
    language = _parse_tag(code)
    if language is None or not language.is_valid() or code.lower() == _SOURCE_SUFFIX:
        return None
    # Most three-letter strings, such as `txt` and `raw`, are the code of a rare language.
    base = Language.make(language.prefer_macrolanguage().language)
    is_common = len(str(base)) == 2 or base.speaking_population() > 0
    return language if is_common or language.script else None


def _look_up_name(name: str) -> Language | None:
    try:
        return langcodes.find(name)
    except LookupError:
        return None


def _find_by_name(name: str) -> Language | None:
    language = _look_up_name(name)
    # langcodes also matches a prefix of the text, as in "German is hard".
    if language is None or language == _look_up_name(name.rpartition(" ")[0]):
        return None
    return _find_by_code(str(language))


def find_language(text: str) -> Language | None:
    """Parse a code (`de`, `deu`, `pt-BR`, `spa_Latn`) or a name (`German`, `Deutsch`)."""
    return _find_by_code(text) or _find_by_name(text)


def is_language_code(text: str) -> bool:
    """Return whether `text` is the code of one language, and not of a group such as `mul`."""
    return _find_by_code(text) is not None


def get_file_language(path: str | Path) -> str | None:
    """Return the suffix of `train.de` or `train.de.gz`, if it denotes a language."""
    suffix = strip_compression_suffix(Path(path)).suffix.removeprefix(".")
    return suffix if find_language(suffix) else None


def _parse_language(text: str) -> Language | None:
    """Parse a text that is known to denote a language, which may be a rare one."""
    text = re.sub("[A-Za-z]+", lambda match: _SUBTAG_ALIASES.get(match[0], match[0]), text)
    return find_language(text) or _parse_tag(text)


def _compute_distance(requested: str, supported: str) -> float:
    first, second = _parse_language(requested), _parse_language(supported)
    if first is None or second is None:
        return float("inf")
    if first.script and second.script and first.script != second.script:
        return float("inf")  # CLDR counts Serbian's two scripts as close
    return langcodes.tag_distance(first, second)


def is_same_language(first: str, second: str) -> bool:
    """Return whether two codes or names denote the same language and script."""
    return first == second or _compute_distance(first, second) <= _MAX_VARIANT_DISTANCE


def find_matching_code(language: str, codes: Iterable[str]) -> str | None:
    """Return the closest of `codes` that denotes `language`, if any."""
    requested = _parse_language(language)

    def get_sort_key(code: str) -> tuple[bool, float, bool, int]:
        # CLDR merges a few languages, such as Akan and Twi. The code's prefix breaks that tie.
        has_prefix = code.startswith(language)
        return code != language, _compute_distance(language, code), not has_prefix, len(code)

    def is_match(code: str) -> bool:
        # `sat` must match `sat_Beng`, although CLDR expects another script.
        has_base = requested is not None and requested == _parse_language(code.partition("_")[0])
        return has_base or is_same_language(language, code)

    return min(filter(is_match, codes), key=get_sort_key, default=None)


def find_model_code(language: str, codes: Collection[str]) -> str | None:
    """Return the one of a model's `codes` that best denotes `language`, if any.

    If `language` has a script or a region, the code must be of the script that it implies.
    """
    if language in codes:
        return language
    if (requested := _parse_language(language)) is None:
        return None
    codes_by_rank = defaultdict(list)
    for code in codes:
        if find_matching_code(language, [code]) and (parsed := _parse_language(code)):
            has_other_script = parsed.maximize().script != requested.maximize().script
            if not (has_other_script and (requested.script or requested.territory)):
                # The requested region is best, and a code without one comes next.
                region_rank = {None: 1, requested.territory: 0}.get(parsed.territory, 2)
                codes_by_rank[has_other_script, region_rank].append(code)
    if not codes_by_rank:
        return None
    return find_matching_code(language, codes_by_rank[min(codes_by_rank)])


def is_variety_of(language: str, code: str) -> bool:
    """Return whether `language`, in any script or region, is `code` or one of its members."""
    base = get_base_code(language) or language
    return any(is_same_language(item, code) for item in (base, MACROLANGUAGES.get(base, base)))


def get_base_code(language: str | None) -> str | None:
    """Return the shortest code, without script or region: `zh` for `cmn_Hant` or `Chinese`."""
    parsed = find_language(language or "")
    return None if parsed is None else parsed.prefer_macrolanguage().language


def get_english_name(language: str) -> str:
    """Return `German` for `de`, or `language` itself if it is not recognized."""
    parsed = find_language(language)
    return language if parsed is None else parsed.language_name("en")
