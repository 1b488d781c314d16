"""A synthetic German-English corpus from a small grammar, with exact paraphrases.

German paraphrases differ in their synonyms and in their first constituent.
"""

import json
import random
from pathlib import Path

from conmt_fast.runtime.files import write_lines

_TRAIN_PAIR_COUNT = 3000
_VALID_PAIR_COUNT = 200

# Each English phrase, with its German synonyms.
_ADJECTIVES = {
    "old": "alte|betagte",
    "clever": "kluge|schlaue",
    "friendly": "freundliche|nette",
    "cheerful": "fröhliche|heitere",
    "quiet": "ruhige|stille",
    "brave": "mutige|tapfere",
}
_PEOPLE = {
    "doctor": "der Arzt|der Doktor",
    "boy": "der Junge|der Knabe",
    "butcher": "der Metzger|der Fleischer",
    "farmer": "der Bauer|der Landwirt",
    "carpenter": "der Tischler|der Schreiner",
    "grandmother": "die Großmutter|die Oma",
    "boss": "die Chefin|die Vorgesetzte",
    "child": "das Kind",
}
_VERBS = {
    "buys": "kauft|erwirbt",
    "gets": "bekommt|erhält",
    "needs": "braucht|benötigt",
    "cleans": "putzt|reinigt",
    "uses": "benutzt|verwendet",
    "hides": "versteckt|verbirgt",
    "checks": "prüft|kontrolliert",
}
_OBJECTS = {
    "a car": "ein Auto|einen Wagen",
    "a bicycle": "ein Fahrrad|ein Rad",
    "a sofa": "ein Sofa|eine Couch",
    "a computer": "einen Computer|einen Rechner",
    "a mobile phone": "ein Handy|ein Mobiltelefon",
    "a television": "einen Fernseher|ein Fernsehgerät",
    "a camera": "eine Kamera|einen Fotoapparat",
    "a wallet": "einen Geldbeutel|ein Portemonnaie",
}
_LOCATIONS = {
    "in the shop": "im Laden|im Geschäft",
    "in the hospital": "im Krankenhaus|in der Klinik",
    "in the city centre": "im Stadtzentrum|in der Innenstadt",
    "at home": "zu Hause|daheim",
    "in the library": "in der Bibliothek|in der Bücherei",
}
_TIMES = {
    "on Saturday": "am Samstag|am Sonnabend",
    "in the evening": "am Abend|abends",
    "in the morning": "am Morgen|morgens",
    "every day": "jeden Tag|täglich",
    "in spring": "im Frühling|im Frühjahr",
}
_SLOTS = (_ADJECTIVES, _PEOPLE, _VERBS, _OBJECTS, _LOCATIONS, _TIMES)

type Meaning = tuple[str, ...]  # the English phrase of each slot


def _generate_german(meaning: Meaning, rng: random.Random) -> str:
    adjective, person, verb, item, location, time = (
        rng.choice(slot[english].split("|")) for slot, english in zip(_SLOTS, meaning, strict=True)
    )
    phrases = [person.replace(" ", f" {adjective} "), time, location]
    first = phrases.pop(rng.randrange(len(phrases)))
    return f"{first[0].upper()}{first[1:]} {verb} {' '.join(phrases)} {item}."


def _generate_triple(meaning: Meaning, rng: random.Random) -> tuple[str, str, str]:
    source = paraphrase = _generate_german(meaning, rng)
    while paraphrase == source:
        paraphrase = _generate_german(meaning, rng)
    return source, paraphrase, f"The {' '.join(meaning)}."


def write_example(directory: Path) -> None:
    """Write `train` and `valid`, with disjoint meanings and one paraphrase per source."""
    rng = random.Random(0)
    meanings: dict[Meaning, None] = {}
    while len(meanings) < _TRAIN_PAIR_COUNT + _VALID_PAIR_COUNT:
        meanings[tuple(rng.choice(list(slot)) for slot in _SLOTS)] = None
    triples = [_generate_triple(meaning, rng) for meaning in meanings]
    train = triples[:_TRAIN_PAIR_COUNT]
    valid = triples[_TRAIN_PAIR_COUNT:]
    for split, rows in (("train", train), ("valid", valid)):
        write_lines(directory / f"{split}.de", (source for source, _, _ in rows))
        write_lines(directory / f"{split}.en", (target for _, _, target in rows))
    write_lines(directory / "valid.reworded.de", (paraphrase for _, paraphrase, _ in valid))
    records = (json.dumps([paraphrase], ensure_ascii=False) for _, paraphrase, _ in train)
    write_lines(directory / "train.equivalents.jsonl", records)
    notice = "Synthetic text, from the grammar in conmt_fast.data.example."
    write_lines(directory / "README", [notice])
