"""Builds a `Comparison` from models, commands, functions or saved translations."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from conmt_fast.config.options import (
    DeviceOptions,
    PretrainedOptions,
    ScoringOptions,
    SearchOptions,
)
from conmt_fast.data.languages import get_base_code
from conmt_fast.data.readers.columns import Languages
from conmt_fast.evaluation.audit import RobustnessEvaluation
from conmt_fast.evaluation.comparison import Comparison
from conmt_fast.evaluation.metrics import Evaluation, Texts
from conmt_fast.evaluation.robustness import (
    Output,
    Outputs,
    PerturbedTestSet,
    create_perturbed_test_sets,
    create_variant_test_sets,
    get_variant_name,
    translate_test_sets,
)
from conmt_fast.evaluation.segments import read_segments
from conmt_fast.inference.external import translate_with_command, translate_with_function
from conmt_fast.inference.text_config import create_text_config
from conmt_fast.pipeline.run_directory import RunDirectory, find_run
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.faults import Fault, format_warnings
from conmt_fast.text.typing_errors import TypingErrors

type System = Callable[[list[PerturbedTestSet]], Outputs]


class ComparisonOptions(NamedTuple):
    scoring: ScoringOptions
    languages: Languages
    glossary: str | None = None
    has_stress: bool = False
    typing_errors: TypingErrors | None = None
    has_synthetic_paraphrase: bool = False  # whether the last source variant is synthetic


def translate_with_model(
    translate_quietly: Callable[..., list[str]], test_sets: list[PerturbedTestSet]
) -> Outputs:
    """Log the warnings about the source files. The perturbed sources have no line number."""
    faults: dict[str, list[Fault]] = {}
    translate = partial(translate_quietly, faults=faults)
    outputs = translate_test_sets(test_sets, translate, faults)
    for variant in (outputs[each.name] for each in test_sets if each.is_variant):
        numbered = ((i + 1, f) for i, output in variant.items() for f in output.faults or ())
        for message in format_warnings(numbered):
            logger.warning(message)
    return outputs


def create_model_system(
    name: str, search: SearchOptions, pretrained: PretrainedOptions, device: DeviceOptions
) -> System:
    """The model is in memory only while it translates."""
    # Files and commands alone need no torch.
    from conmt_fast.config.devices import use_hardware
    from conmt_fast.pipeline.context import open_model, validate_pretrained_name

    if not find_run(name):
        validate_pretrained_name(name)

    def translate(test_sets: list[PerturbedTestSet]) -> Outputs:
        with use_hardware(device) as hardware:
            translator = open_model(name, hardware, search, pretrained)
            return translate_with_model(translator.translate_quietly, test_sets)

    return translate


def create_command_system(command: str, flag: str) -> System:
    return partial(translate_test_sets, translate=partial(translate_with_command, command, flag))


def create_function_system(function: Callable[[list[str]], Iterable[str]]) -> System:
    return partial(translate_test_sets, translate=partial(translate_with_function, function))


def create_segments_system(path: Path) -> System:
    return partial(read_segments, path)


def create_file_system(translations: Texts) -> System:
    """`translations` has a list for each source variant, and none for a perturbed source."""
    return lambda _: {
        get_variant_name(index): dict(enumerate(map(Output, texts)))
        for index, texts in enumerate(translations)
    }


def compare_systems(
    systems: dict[str, System], sources: Texts, references: Texts, options: ComparisonOptions
) -> Comparison:
    """If the sources are unknown, each of them is an empty string."""
    checker = create_text_config(options.languages, options.glossary).create_checker()
    if options.has_stress:
        language = get_base_code(options.languages.source)
        test_sets = create_perturbed_test_sets(sources, language, options.typing_errors)
    else:
        test_sets = create_variant_test_sets(sources)
    # The baseline is first, so that a saved one is rejected before anything is translated.
    outputs = {name: system(test_sets) for name, system in reversed(systems.items())}
    evaluations, robustness, scoring = {}, {}, options.scoring
    for name in systems:
        robustness[name] = RobustnessEvaluation(
            test_sets, outputs[name], references, scoring, checker
        )
        if references:
            translations = [
                [outputs[name][test_set.name][index].translation for index in test_set.sources]
                for test_set in test_sets
                if test_set.is_variant
            ]
            synthetic_count = int(options.has_synthetic_paraphrase)
            evaluations[name] = Evaluation(translations, references, scoring, synthetic_count)
    return Comparison(
        sources,
        evaluations,
        robustness,
        options.has_stress,
        options.has_synthetic_paraphrase,
        has_glossary=options.glossary is not None,
    )


def generate_paraphrases(
    run: RunDirectory | None, sources: Sequence[str], device: DeviceOptions
) -> list[str]:
    from conmt_fast.pipeline.paraphrases import paraphrase_sources

    if run is None:
        raise UserError("--reword needs a run's reverse model; --stress works with any system")
    if not run.get_reference_weights().exists():
        raise UserError(f"--reword needs the final checkpoint of stage 1, which {run.path} lacks")
    return paraphrase_sources(run, sources, device)
