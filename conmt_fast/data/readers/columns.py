"""Selection of a table's columns by the flags and the header, never by the cells below it."""

import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from conmt_fast.data.languages import find_language, find_matching_code, get_base_code
from conmt_fast.runtime.errors import UserError

SIDES = ("source", "target")
_VOCABULARY = {  # by precedence within one name
    "language": "lang language locale",
    "metadata": "id idx index no nr number key path url location context note notes comment "
    "comments label category domain date score length len fuzzy",
    "prediction": "prediction predictions pred hypothesis hyp mt system sys",
    "source": "source src input prompt original quelle",
    "target": "target tgt trg reference ref msgstr ziel cible",
    "output": "output completion translation",  # the prediction beside a target, else the target
    "text": "text sentence sent segment string term msgid",
}
_ROLES = {word: role for role, words in _VOCABULARY.items() for word in words.split()}
_WORD = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+")  # splits camelCase too
_NAME = regex.compile(r"(?=.{,40}$)(?!(\S+\s+){4})[\w\s()\[\]#:/-]+(\.\w+)*")  # not a sentence


class Label(NamedTuple):
    name: str
    role: str | None = "text"  # a key of `_VOCABULARY`, or None for an unknown name
    language: str | None = None
    side: str | None = None  # "source" for `src_lang` too
    qualifiers: frozenset[str] = frozenset()  # the words that are not in `_VOCABULARY`


def find_header_language(name: str) -> str | None:
    """Return the language in a name like `Deutsch`, `Source (de)`, `text_de` or `German text`."""
    bracketed = re.findall(r"[(\[]\s*(.*?)\s*[)\]]", name[:40])
    # A short word is a code only by its case or position: "es regnet" names no language.
    words = [word for word in name.split() if len(word) > 3 or word.isupper()]
    parts = [] if " " in name else [*name.split("."), *re.split("[._:/-]", name)]
    candidates = [name, *bracketed, *words, *reversed(parts)] if _NAME.fullmatch(name) else []
    return next(filter(find_language, candidates), None)


def _parse_label(name: str, codes: Collection[str | None]) -> Label:
    """A vocabulary word such as `id` or `mt` is a language only in brackets or in `codes`."""
    language = name if name and name in codes else find_header_language(name)
    if language and language.lower() in _ROLES and f"({language})" not in name:
        language = language if language.lower() in codes else None
    words = {*map(str.lower, _WORD.findall("".join(name.rsplit(language or "\0", 1))))}
    roles = {*map(_ROLES.get, words)} or {"text" if name else "metadata"}
    role, side = (next((r for r in order if r in roles), None) for order in (_VOCABULARY, SIDES))
    return Label(name, role, language, side, frozenset(words.difference(_ROLES)))


def parse_labels(names: Sequence[str], requested: Collection[str | None]) -> list[Label]:
    codes = [get_base_code(find_header_language(name)) for name in names if name]
    codes = codes if len(codes) == 2 and all(codes) else []  # as in `id,en`
    labels = [_parse_label(x, {*codes, *requested, *map(get_base_code, requested)}) for x in names]
    output_role = "prediction" if any(label.role == "target" for label in labels) else "target"
    labels = [x._replace(role=output_role) if x.role == "output" else x for x in labels]
    # `source_phrase` is a side beside `target_phrase`, but `source_dataset` alone is unknown.
    sources, targets = ({x.qualifiers for x in labels if x.role == side} for side in SIDES)
    known = sources & targets | {frozenset[str]()}
    is_known = (x.qualifiers in known or x.language or x.role == "metadata" for x in labels)
    return [x if keep else x._replace(role=None) for x, keep in zip(labels, is_known, strict=True)]


def is_header(cells: list[str], below: list[str], declared: Collection[object]) -> bool:
    """Return whether `cells` have a name that a flag `declared`, or two distinct known names."""
    meanings: set[object] = set()
    # The values of a column of language codes repeat, unlike its name.
    for cell in (cell for i, cell in enumerate(cells) if cell and cell not in below[i : i + 1]):
        if cell in declared and not cell.isdecimal():
            return True
        label, language = _parse_label(cell, ()), get_base_code(find_header_language(cell))
        is_known = any(map(str.isalpha, cell)) and not label.qualifiers
        if _NAME.fullmatch(cell) and (language or label.side or is_known):
            meanings.add((label.side, language) if label.side or language else cell.lower())
            if sum(map(bool, cells)) == 1:  # `Hi` alone is more likely a greeting than Hindi
                return is_known and label.role != "metadata" and (len(cell) > 3 or not language)
    return len(meanings) > 1


@dataclass(frozen=True)
class Languages:
    """The two languages, which iteration yields, and their column flags. None is unset."""

    source: str | None = None
    target: str | None = None
    source_column: str | None = None
    target_column: str | None = None

    def __iter__(self) -> Iterator[str | None]:
        return iter((self.source, self.target))

    def get_flag(self, side: str) -> str | None:
        return self.source_column if side == "source" else self.target_column


def create_column_error(path: object, cause: str, labels: Sequence[Label]) -> UserError:
    names = [f"{number}={reprlib.repr(label.name)}" for number, label in enumerate(labels[:10], 1)]
    return UserError(
        f"{path} has {cause}; its columns are {', '.join(names)}{', ...' * (len(labels) > 10)}; "
        "choose by --source-column and --target-column, which take a name or a number"
    )


def _find_flagged_column(flag: str, labels: Sequence[Label], path: object) -> int:
    """`de` and `translation` name `Translation (de)`, if no column has exactly that name."""
    names = [str(n) if flag.isdecimal() else x.name for n, x in enumerate(labels, start=1)]
    parts = [(name.lower(), *re.split(r"\s*[().]", name.lower())) for name in names]
    matches = [index for index, name in enumerate(names) if name == flag]
    matches = matches or [index for index, part in enumerate(parts) if flag.lower() in part]
    if len(matches) != 1:
        raise create_column_error(path, f"no unique column {flag!r}", labels)
    return matches[0]


def _match_language(language: str | None, side: str, texts: dict[int, Label]) -> list[int]:
    codes = [label.language for label in texts.values() if label.language]
    code = language and find_matching_code(language, codes)
    matches = [index for index, label in texts.items() if code and label.language == code]
    exact = [index for index in matches if texts[index].name == language]
    return exact or [index for index in matches if texts[index].role == side] or matches


def _match_role(side: str, texts: dict[int, Label]) -> list[int]:
    """Beside `de` and `en`, or beside `text`, a lone `source` may be the data's provenance."""
    roles = [label.role for label in texts.values() if not label.language]
    has_rival = len(texts) - len(roles) > 1 or (side == "source" and "text" in roles)
    is_trusted = not has_rival or {*SIDES} <= {label.role for label in texts.values()}
    return [i for i, x in texts.items() if x.role == side and (is_trusted or x.language)]


def select_columns(
    labels: Sequence[Label], languages: Languages, sides: Sequence[str], path: object
) -> dict[str, int]:
    """Map `sides` to indices: by flag, language or role, or because no other column remains."""
    predictions = [index for index, label in enumerate(labels) if label.role == "prediction"]
    if "prediction" in sides and len(predictions) == 1:
        return {"prediction": predictions[0]}
    required = ["target" if side == "prediction" else side for side in sides]
    requested = dict(zip(SIDES, languages, strict=True))
    flags = {side: flag for side in required if (flag := languages.get_flag(side))}
    chosen = {side: _find_flagged_column(flag, labels, path) for side, flag in flags.items()}
    if len({*chosen.values()}) < len(chosen):
        raise create_column_error(path, "one column chosen for both sides", labels)
    texts = {i: x for i, x in enumerate(labels) if x.role in (*SIDES, "text", None)}

    def is_available(side: str, index: int) -> bool:
        expected, actual = requested[side], labels[index].language
        has_conflict = expected and actual and not find_matching_code(expected, [actual])
        return index not in chosen.values() and not has_conflict

    by_language = [(side, _match_language(requested[side], side, texts)) for side in SIDES]
    by_role = [(side, _match_role(side, texts)) for side in SIDES]
    for side, matches in by_role if languages.source == languages.target else by_language + by_role:
        if len(matches := [index for index in matches if is_available(side, index)]) == 1:
            chosen.setdefault(side, matches[0])

    remaining = [index for index in texts if index not in chosen.values()]
    unset = [side for side in (SIDES if remaining[1:] else required) if side not in chosen]
    with_language = [index for index in remaining if texts[index].language]
    remaining = with_language if len(with_language) >= len(unset) else remaining

    def is_eligible(side: str, index: int) -> bool:
        _, role, language, *_ = labels[index]
        if len(unset) == 1:  # only a flag reverses the roles
            return role == side or role not in SIDES or bool(flags)
        # Order decides between languages or unnamed columns. Read alone, `id` may be no language.
        return len(sides) > 1 or language.lower() not in _ROLES if language else role == "text"

    pairs = list(zip(unset, remaining, strict=False))
    if len(remaining) == len(unset) and all(is_available(*x) and is_eligible(*x) for x in pairs):
        chosen.update(pairs)
    for side in (side for side in required if side not in chosen):
        raise create_column_error(path, f"no unique column for {requested[side] or side}", labels)
    if "prediction" in sides and "target" not in flags:  # another column may be the output
        codes = {label.language for index, label in texts.items() if index not in chosen.values()}
        if predictions or codes & {None, labels[chosen["target"]].language}:
            raise create_column_error(path, "no unique column named prediction", labels)
    return chosen | {side: chosen[other] for side, other in zip(sides, required, strict=True)}
