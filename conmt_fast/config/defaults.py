"""Chooses the options that the user left unset, from the corpus and the device."""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from conmt_fast.config.options import DEFAULT_SLIP_RATE, SOURCE_TEXT_METHOD, TrainConfig
from conmt_fast.config.resolved import ResolvedConfig

_PEAK_LR = {"tiny": 4e-3, "base": 1e-3, "big": 7e-4, "deep": 2e-3}
_TINY_MUON_LR = 7e-3
_TINY_DROPOUT_PER_EPOCH = 0.004
_MIN_DROPOUT = 0.05
# Back-translation is the default if the reverse model reaches a minimum, or an option implies it.
_MIN_REVERSE_EPOCHS = 20
_MIN_REVERSE_TOKENS = 8_000_000
_BACK_TRANSLATION_OPTIONS = ("reverse_steps", "candidates", "tolerance", "monolingual")
# From this size on, a wider model is better on a GPU, and back-translations need no filter.
_LARGE_CORPUS_PAIRS = 100_000
_PRETRAINED_EPOCHS = 4
_SOURCE_TEXT_STEPS = 1200
_MAX_SOURCE_TEXT_EPOCHS = 20


class CorpusSize(NamedTuple):
    pair_count: int
    target_tokens: int
    monolingual_tokens: int = 0
    corpus_count: int = 1


class MethodDefaults(NamedTuple):
    kl_weight: float = 1.25
    is_baseline: bool = False  # its stage 2 has the same loss as stage 1


class DefaultsContext(NamedTuple):
    size: CorpusSize
    method: MethodDefaults
    schedule_scale: float = 1.0  # of the default step counts, to fit --time-budget


class StepCounts(NamedTuple):
    base_steps: int
    reverse_steps: int
    meta_steps: int
    warmup: int


def fill_unset[Options](options: Options, **values: Any) -> Options:
    """Return the dataclass `options` with `values` in those fields that are None."""
    unset = {name: value for name, value in values.items() if getattr(options, name) is None}
    return replace(options, **unset)  # type: ignore[type-var]


def choose_vocab_size(pair_count: int, alphabet_size: int) -> int:
    """Return about 4,000 pieces for 40,000 pairs, and 32,000 from 2.6 million."""
    size = max(min(alphabet_size + 20 * math.sqrt(pair_count), 32_000), 2 * alphabet_size)
    return math.ceil(size / 64) * 64


def is_baseline_run(options: TrainConfig, method: MethodDefaults) -> bool:
    """Such a run is plain training throughout, and spends the time of all stages on stage 1."""
    return method.is_baseline and options.init is None


def halve_dropout(dropout: float) -> float:
    """Return dropout / 2, but at least min(dropout, 0.1).

    Stage 2 and the reverse model underfit at the rate of stage 1.
    """
    return max(dropout / 2, min(dropout, 0.1))


def _choose_dropout(arch: str | None, size: CorpusSize, epochs: float, is_baseline: bool) -> float:
    if size.pair_count >= 1_000_000:
        limit = 0.1
    elif arch != "tiny":
        limit = 0.3
    elif size.target_tokens >= 1_000_000:
        limit = 0.15
    else:
        limit = 0.3 if is_baseline else 0.25
    if arch != "tiny":
        return limit
    return min(max(round(_TINY_DROPOUT_PER_EPOCH * epochs, 2), _MIN_DROPOUT), limit)


def _choose_sampler(options: TrainConfig, size: CorpusSize, reverse_tokens: int) -> str:
    """In a short run, the reverse model costs more than its paraphrases gain."""
    min_tokens = min(_MIN_REVERSE_EPOCHS * size.target_tokens, _MIN_REVERSE_TOKENS)
    is_implied = options.slip_rate == 0 or any(
        getattr(options, name) is not None for name in _BACK_TRANSLATION_OPTIONS
    )
    return "back-translation" if is_implied or reverse_tokens >= min_tokens else "slips"


def _choose_batch_tokens(size: CorpusSize, is_cpu: bool) -> int:
    """A small corpus needs many updates more than it needs large ones."""
    if not is_cpu and size.pair_count >= _LARGE_CORPUS_PAIRS:
        return 8192
    tokens = 2 ** round(math.log2(math.sqrt(size.target_tokens) * 3))
    return min(max(tokens, 256), 4096 if is_cpu else 8192)


def _fill_for_new_model(
    options: TrainConfig, context: DefaultsContext, update_tokens: int
) -> TrainConfig:
    """The dropout and the sampler follow the schedule's length, before --max-steps cuts it."""
    size, method, _ = context
    steps = choose_step_counts(replace(options, max_steps=None), context, update_tokens)
    epochs = (steps.base_steps or steps.meta_steps) * update_tokens / _count_tokens(options, size)
    sampler = _choose_sampler(options, size, steps.reverse_steps * update_tokens)
    options = fill_unset(options, sampler=sampler, optimizer="muon")
    is_tiny = options.device == "cpu" or size.pair_count < _LARGE_CORPUS_PAIRS
    if options.arch is None and not is_tiny and size.pair_count < 300_000:
        options = fill_unset(options, width=256)
    arch = options.arch or ("tiny" if is_tiny else "base")
    is_narrow_base = arch == "base" and options.width is not None and options.width <= 256
    lr = 2e-3 if is_narrow_base else _PEAK_LR[arch]
    if arch == "tiny" and options.optimizer == "muon":
        lr = _TINY_MUON_LR
    if options.base_steps == 0 and options.init is None:  # no model can filter the paraphrases
        options = fill_unset(options, tolerance=math.inf)
    dropout = _choose_dropout(arch, size, epochs, is_baseline_run(options, method))
    return fill_unset(options, arch=arch, lr=lr, dropout=dropout)


def _fill_for_pretrained(options: TrainConfig, is_baseline: bool) -> TrainConfig:
    """The model can copy, it serves as stage 1, and it may not learn the reverse direction."""
    needs_stage_1 = is_baseline or options.meta_steps == 0 or options.meta_start == "continue"
    if not needs_stage_1 and options.init is None:
        options = fill_unset(options, base_steps=0)
    lr = 1e-4 if options.lora is None else 1e-3
    return fill_unset(
        options, optimizer="adamw", lr=lr, dropout=0.1, sampler="slips", copy_share=0.0
    )


def _fill_for_source_text(options: TrainConfig) -> TrainConfig:
    """The original is the teacher, so neither dropout nor decay may move the student from it."""
    options = fill_unset(options, optimizer="relative-adam" if options.lora is None else "adamw")
    lr = options.lr or 1e-3
    return fill_unset(
        replace(options, method=SOURCE_TEXT_METHOD),
        lr=lr,
        meta_lr=lr,
        dropout=0.0,
        weight_decay=0.0,
        batch_tokens=512 if options.device == "cpu" else 4096,
        slip_rate=0.85,
        base_steps=0,
        sampler="slips",
        copy_share=0.0,
    )


def resolve_config(
    options: TrainConfig, context: DefaultsContext, world_size: int = 1
) -> ResolvedConfig:
    size, method, _ = context
    is_baseline = is_baseline_run(options, method)
    if options.source_text is not None:
        options = _fill_for_source_text(options)
    elif options.pretrained is not None:
        options = _fill_for_pretrained(options, is_baseline)
    batch_tokens = options.batch_tokens or _choose_batch_tokens(size, options.device == "cpu")
    update_tokens = batch_tokens * options.accumulate * world_size
    if options.source_text is None and options.pretrained is None:
        options = _fill_for_new_model(options, context, update_tokens)
    lr, dropout = options.lr or 0.0, options.dropout or 0.0
    if options.base_steps == 0 and options.init is None:  # stage 2 does stage 1's work too
        meta_dropout = max(dropout * 2 / 3, min(dropout, 0.1))
        options = fill_unset(options, meta_lr=lr, meta_dropout=meta_dropout)
    options = fill_unset(
        options,
        batch_tokens=batch_tokens,
        meta_lr=lr / (4 if is_baseline else 2),
        meta_dropout=halve_dropout(dropout),
        kl_weight=method.kl_weight,
        weight_decay=0.1,
        slip_rate=DEFAULT_SLIP_RATE,
        copy_share=0.06,
        base_slip_rate=0.0 if is_baseline and not options.typed else 0.15,
        tolerance=math.inf if size.pair_count >= _LARGE_CORPUS_PAIRS else 0.4,
    )
    options = _fill_pool_size(options, context, update_tokens)
    steps = choose_step_counts(options, context, update_tokens)
    return ResolvedConfig(**asdict(options) | steps._asdict(), update_tokens=update_tokens)


def _fill_pool_size(
    options: TrainConfig, context: DefaultsContext, update_tokens: int
) -> TrainConfig:
    """Each epoch of stage 2 reads one paraphrase of a pair, so more would be unused."""
    size = context.size
    steps = choose_step_counts(replace(options, max_steps=None), context, update_tokens)
    epochs = math.ceil(steps.meta_steps * update_tokens / size.target_tokens)
    is_filtered = options.tolerance != math.inf
    if options.sampler == "slips":
        pool_size = 2  # for the paraphrases that the user and the corpus supply
    elif size.corpus_count > 1:
        pool_size = size.corpus_count - 1  # one in each other language
    else:
        pool_size = min(max(epochs, 2), 4 if is_filtered else 8)
    pool_size = options.pool_size or pool_size
    candidates = min(2 * pool_size, 8) if is_filtered else pool_size
    candidates = 4 if options.sampler == "paper" else candidates
    return fill_unset(options, pool_size=pool_size, candidates=candidates)


def _count_tokens(options: TrainConfig, size: CorpusSize) -> float:
    """Return the target tokens of an epoch."""
    real_tokens = size.target_tokens * (options.upsample if size.monolingual_tokens else 1)
    return real_tokens + size.monolingual_tokens


def choose_step_counts(
    options: TrainConfig, context: DefaultsContext, update_tokens: int
) -> StepCounts:
    """A baseline run's `meta_steps` is valid only if the dropout rates of `options` are set."""
    size, method, scale = context

    def limit_steps(steps: float) -> int:
        return math.ceil(min(steps, options.max_steps or steps))

    tokens = _count_tokens(options, size)
    epochs = min(max(70_000 / math.sqrt(tokens), 20), 100)
    epochs = epochs if options.pretrained is None else _PRETRAINED_EPOCHS
    base_steps = options.base_steps or scale * max(epochs * tokens / update_tokens, 300)
    meta_steps = base_steps / 4 * (scale if options.base_steps else 1)
    reverse_steps = options.reverse_steps or meta_steps
    if options.source_text is not None:
        max_steps = max(_MAX_SOURCE_TEXT_EPOCHS * tokens / update_tokens, 100)
        base_steps, meta_steps = 0, scale * min(_SOURCE_TEXT_STEPS, max_steps)
    elif options.base_steps == 0 and options.init is None:
        base_steps, meta_steps = 0, base_steps
    elif is_baseline_run(options, method):
        base_steps = options.base_steps or 2 * base_steps
        # A short stage 2 gains from its lower dropout alone.
        meta_steps = limit_steps(base_steps) / 40 if options.meta_dropout != options.dropout else 0
    warmup = math.ceil(limit_steps(base_steps or 4 * reverse_steps) / 10)
    return StepCounts(
        base_steps=limit_steps(base_steps),
        reverse_steps=limit_steps(reverse_steps),
        meta_steps=limit_steps(meta_steps if options.meta_steps is None else options.meta_steps),
        warmup=options.warmup or min(warmup, 4000),
    )
