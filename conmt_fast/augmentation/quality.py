"""Statistics on the meaning preservation and the lexical diversity of paraphrases."""

from collections.abc import Sequence
from statistics import fmean

from sacrebleu.metrics import CHRF

from conmt_fast.config.options import ScoringOptions
from conmt_fast.evaluation.metrics import create_bleu
from conmt_fast.inference.translator import Translator

_MAX_EXAMPLES = 5
_MAX_PARAPHRASES = 3  # per example


def describe_paraphrases(
    sources: list[str],
    targets: list[str],
    groups: list[list[str]],
    translator: Translator,
    language: str | None,
) -> str:
    """Format a few examples, followed by statistics over all paraphrases in `groups`."""
    lines = []
    pairs = list(zip(sources, targets, groups, strict=True))
    for source, target, group in pairs[:: -(-len(pairs) // _MAX_EXAMPLES)]:
        lines += [f"{source}  ->  {target}", *(f"    {p}" for p in group[:_MAX_PARAPHRASES]), ""]
    rows = [(text, source, target) for source, target, group in pairs for text in group]
    paraphrases, originals, references = zip(*rows, strict=True)
    bleu = create_bleu(ScoringOptions(target_lang=language), targets)

    def compute_bleu(inputs: Sequence[str], expected: Sequence[str]) -> float:
        return bleu.corpus_score(list(translator.translate(inputs)), [expected]).score

    chrf = CHRF().corpus_score(paraphrases, [originals]).score
    copy_rate = fmean(text == source for text, source, _ in rows)
    lines += [
        f"{len(rows):,} equivalents of {len(pairs):,} training pairs:",
        f"{compute_bleu(sources, targets):6.1f}  BLEU of stage 1 on the sources",
        f"{compute_bleu(paraphrases, references):6.1f}  BLEU of stage 1 on the equivalents",
        f"{chrf:6.1f}  chrF of the equivalents against their sources",
        f"{100 * copy_rate:6.1f}  percent of the equivalents that are their source",
    ]
    return "\n".join([*lines, "The nearer the two BLEU scores, the better the meaning is kept."])
