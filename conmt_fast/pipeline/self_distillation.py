"""The data of a run with `--source-text`: the original model's translations and decoder states."""

import math
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch

from conmt_fast.config.options import SearchOptions
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.languages import get_base_code
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus, split_by_tokens
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.tokenizers.base import TARGET
from conmt_fast.inference.corrector_files import read_corrector, write_corrector
from conmt_fast.inference.translator import Translator
from conmt_fast.pipeline.context import RunContext
from conmt_fast.pipeline.plan import StageSpec
from conmt_fast.pipeline.stages import create_model, create_perturber
from conmt_fast.pipeline.synthetic import encode_output, split_into_shards
from conmt_fast.runtime.console import logger, show_progress
from conmt_fast.runtime.distributed import run_on_main_rank
from conmt_fast.runtime.files import write_lines
from conmt_fast.runtime.seeding import create_python_rng
from conmt_fast.runtime.shards import append_once, write_in_shards
from conmt_fast.text.correction_learning import learn_corrector
from conmt_fast.text.normalization import normalize_text

TEACHER_SEARCH = SearchOptions(beam=1)
_MIN_EPOCHS = 4  # the teacher's work on a sentence costs about as much as one epoch
_EXTRA_TYPED_REPEATS = 2
_STATE_BATCH_TOKENS = 4096
_LEXICON_SENTENCES = 50_000


def count_teacher_tokens(config: ResolvedConfig, corpus_tokens: int) -> int:
    """Return the number of source tokens that the teacher translates."""
    return min(math.ceil(config.meta_steps * config.update_tokens / _MIN_EPOCHS), corpus_tokens)


def _load_teacher(context: RunContext) -> Translator:
    return context.load_stage_translator(context.plan.reference, TEACHER_SEARCH)


def _translate(teacher: Translator, sources: list[str]) -> list[str]:
    return list(map(normalize_text, teacher.translate_quietly(sources)))


def read_teacher_references(context: RunContext) -> list[str]:
    """Return the teacher's translations of the held-out sentences. Only rank 0 may call this."""
    path = context.run.data / "teacher-valid.txt"
    if not path.exists():
        [([sources], _)] = context.dataset.read_validation_text()
        write_lines(path, _translate(_load_teacher(context), sources))
    return list(read_lines(path))


def _store_corrector(context: RunContext, spec: StageSpec) -> None:
    """Learn the student's corrector, unless it has one."""
    weights = context.run.get_checkpoints(spec.name).final
    if read_corrector(weights) is None:
        sources = context.dataset.train.source[:_LEXICON_SENTENCES]
        sentences = context.tokenizer.decode_packed(sources)
        pairs = context.dataset.read_typed_pairs() if context.config.typed else []
        language = get_base_code(context.config.source_lang)
        write_corrector(weights, learn_corrector(sentences, pairs, language))


def build_validation_pairs(
    context: RunContext, spec: StageSpec, references: list[str] | None
) -> ParallelCorpus:
    """Return each validation pair twice: with its clean source, and with a perturbed one."""
    sources, targets = context.dataset.valid[:2]
    if references is not None:
        tokenizer, max_length = context.tokenizer, context.config.max_length
        special_tokens = tokenizer.special_tokens[TARGET]
        encoded = tokenizer.tokenize(references, TARGET)
        limit = max_length - special_tokens.size
        targets = PackedSequences.from_lists([special_tokens.wrap(ids[:limit]) for ids in encoded])
    perturber = create_perturber(context, spec, source_rate=1.0)
    perturbed = perturber.perturb_sources(create_python_rng("validation"), sources)
    return ParallelCorpus(sources + perturbed, targets + targets)


@torch.inference_mode()
def _compute_states(teacher: Translator, pairs: ParallelCorpus, indices: np.ndarray) -> np.ndarray:
    """Return the decoder's state for each target token, as pairs of fp16 in int32."""
    model, targets = teacher.model, pairs.target[indices]
    encoding = model.encode(model.pack_source(pairs.source[indices]))
    states = model.decode(encoding, model.pack_target(targets))[: len(targets.ids)]
    return states.half().view(torch.int32).cpu().numpy()


def add_zero_states(context: RunContext, pairs: ParallelCorpus) -> ParallelCorpus:
    """Return `pairs` with states that take no memory, for measuring the speed."""
    model = create_model(context, context.plan.reference)
    lengths = pairs.target.lengths * (model.config.hidden_size // 2)
    zeros = np.broadcast_to(np.int32(0), lengths.sum(dtype=np.int64))
    return pairs._replace(teacher_states=PackedSequences(zeros, lengths))


def _load_teacher_part(context: RunContext, start: int, stop: int) -> ParallelCorpus:
    """Return the training sentences in [start, stop), with the teacher's output."""
    sources = context.dataset.train.source.view(start, stop)
    load_teacher = cache(partial(_load_teacher, context))
    path = context.run.data / f"teacher-{start}.txt"
    if not run_on_main_rank(path.exists):
        logger.info(f"translating {len(sources):,} sentences with the original model")
        teacher = load_teacher()

        def translate_shard(_: int, shard: slice) -> list[str]:
            return _translate(teacher, context.tokenizer.decode(sources[shard].tolist()))

        write_in_shards(path, split_into_shards(sources), len(sources), translate_shard)
    pairs = ParallelCorpus(sources, encode_output(context, path, TARGET, len(sources)))
    path_prefix = context.run.data / f"states-{start}"

    def write_states() -> None:
        teacher, lengths = load_teacher(), pairs.target.lengths
        count = math.ceil(len(pairs.target.ids) / _STATE_BATCH_TOKENS)
        with show_progress("states", len(lengths)) as advance:
            for indices in split_by_tokens(np.arange(len(lengths)), lengths, count):
                states = _compute_states(teacher, pairs, indices)
                sequences = PackedSequences(states.ravel(), lengths[indices] * states.shape[1])
                sequences.append_to(path_prefix)
                advance(len(indices))

    append_once(path_prefix, path_prefix.with_suffix(".done"), write_states)
    return pairs._replace(teacher_states=PackedSequences.load(path_prefix))


def load_distillation_data(
    context: RunContext, spec: StageSpec
) -> tuple[CorpusMixture, CorpusMixture]:
    """Return the training and the validation data. A run whose steps are raised gains a part."""
    run, sources = context.run, context.dataset.train.source
    token_count = count_teacher_tokens(context.config, len(sources.ids))
    sentence_count = int(sources.offsets.searchsorted(token_count))

    def extend_parts() -> list[int]:
        bounds = run.read_metadata().get("teacher_bounds", [0])
        if sentence_count > bounds[-1]:
            run.update_metadata(teacher_bounds=(bounds := [*bounds, sentence_count]))
        return bounds

    parts = [
        _load_teacher_part(context, *span) for span in pairwise(run_on_main_rank(extend_parts))
    ]
    references = None
    if not context.config.valid:
        references = run_on_main_rank(lambda: read_teacher_references(context))
    run_on_main_rank(lambda: _store_corrector(context, spec))
    valid = build_validation_pairs(context, spec, references)
    train = list(map(WeightedCorpus, parts))
    if context.config.typed:
        # The corrected lines come first, and have about one sentence each.
        count = min(len(context.dataset.read_typed_pairs()), len(parts[0].source))
        train.append(WeightedCorpus(parts[0].view(0, count), _EXTRA_TYPED_REPEATS))
    return CorpusMixture(*train), CorpusMixture(WeightedCorpus(valid))
