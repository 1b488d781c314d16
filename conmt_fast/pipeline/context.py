"""Loads a run's tokenizer, dataset and translators, or a pretrained model that has no run."""

import json
import re
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from conmt_fast.config.options import PretrainedOptions, SearchOptions, TrainConfig
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.data.dataset import EncodedDataset
from conmt_fast.data.languages import get_base_code, is_same_language
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.readers.corpora import get_config_languages
from conmt_fast.data.tokenizers.base import SOURCE, TARGET, Tokenizer
from conmt_fast.data.tokenizers.pretrained import (
    PretrainedSetup,
    PretrainedTokenizer,
    load_tokenizer,
)
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.inference.config import InferenceConfig, describe_pretrained_model
from conmt_fast.inference.corrector_files import read_corrector
from conmt_fast.inference.text_translator import TextTranslator
from conmt_fast.inference.translator import Translator
from conmt_fast.models.base import Model, get_model_class
from conmt_fast.models.pretrained import PretrainedModel
from conmt_fast.models.pretrained_files import is_ctranslate2_model, load_original
from conmt_fast.models.weights import freeze_model, load_model, load_tensors
from conmt_fast.pipeline import migrations
from conmt_fast.pipeline.ctranslate2_models import load_ctranslate2, read_export_settings
from conmt_fast.pipeline.plan import StageSpec, build_plan
from conmt_fast.pipeline.run_directory import RunDirectory, find_run
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.devices import Hardware
from conmt_fast.runtime.distributed import run_on_main_rank
from conmt_fast.runtime.errors import CorruptFileError, UserError
from conmt_fast.text.typing_errors import TypingErrors

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_run_tokenizer(run: RunDirectory, options: TrainConfig) -> Tokenizer:
    if options.pretrained is None:
        return SentencePieceTokenizer.load(run.tokenizer_file)
    try:
        hf_tokenizer = load_tokenizer(run.pretrained)
        model_type = json.loads((run.pretrained / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError):
        raise CorruptFileError(run.pretrained) from None
    setup = migrations.read_pretrained_setup(run.pretrained, hf_tokenizer, model_type, options)
    return PretrainedTokenizer(hf_tokenizer, setup, run.pretrained)


def load_inference_config(run: RunDirectory, tokenizer: Tokenizer) -> InferenceConfig:
    metadata, source_lang = run.read_metadata(), run.read_config().source_lang
    train = run.data / "train" if run.has_training_data() else None
    try:
        return migrations.read_inference_config(metadata, train, source_lang, tokenizer)
    except TypeError:
        raise CorruptFileError(run.metadata_file) from None


def load_forward_config(
    run: RunDirectory, options: TrainConfig, tokenizer: Tokenizer
) -> InferenceConfig:
    """Return the config of the run's source-to-target models."""
    config = load_inference_config(run, tokenizer)
    if options.copy_share:
        config = config._replace(writes_bytes=True, can_copy=True)
    return config._replace(writes_unknown=options.pretrained is not None)


def _create_pretrained_translator(
    model: Model, tokenizer: Tokenizer, search: SearchOptions, languages: Languages, graphs: bool
) -> Translator:
    hf_tokenizer = cast(PretrainedTokenizer, tokenizer).hf_tokenizer
    languages, config = describe_pretrained_model(hf_tokenizer, languages)
    max_length = min(TrainConfig.max_length, model.max_source_length)
    return Translator(model, tokenizer, search, max_length, SOURCE, config, graphs, languages)


class RunContext:
    """One process's view of a run."""

    def __init__(self, run: RunDirectory, config: ResolvedConfig, hardware: Hardware) -> None:
        self.run = run
        self.config = config
        self.hardware = hardware
        self.plan = build_plan(config)
        self.tokenizer = load_run_tokenizer(run, config)

    @cached_property
    def dataset(self) -> EncodedDataset:
        metadata = self.run.read_metadata()
        train_lines, valid_lines = metadata["train_lines"], metadata["valid_lines"]
        if not train_lines or not all(type(count) is int for count in train_lines + valid_lines):
            raise CorruptFileError(self.run.metadata_file)
        return EncodedDataset(self.run.data, train_lines, valid_lines, self.tokenizer)

    @cached_property
    def typing_errors(self) -> TypingErrors | None:
        if not self.config.typed:
            return None
        typed, clean = zip(*self.dataset.read_typed_pairs(), strict=True)
        return TypingErrors.learn(typed, clean, get_base_code(self.config.source_lang))

    def has_weights(self, path: Path) -> bool:
        """Return whether the file exists and is valid. All ranks get the same answer."""

        def check_file() -> bool:
            try:
                return path.exists() and bool(load_tensors(path, self.tokenizer))
            except CorruptFileError:
                logger.warning(f"{path} is corrupt; making it again from the checkpoints")
                return False

        return run_on_main_rank(check_file)

    def get_model_class(self, is_reverse: bool = False) -> type[Model]:
        model_class = get_model_class(self.config)
        return model_class.get_reverse_class() if is_reverse else model_class

    def load_frozen_model(self, weights: Path, is_reverse: bool = False) -> Model:
        model = load_model(self.get_model_class(is_reverse), weights, self.tokenizer)
        return freeze_model(model, self.hardware)

    def load_translator(
        self, options: SearchOptions, weights: Path | None = None, is_reverse: bool = False
    ) -> Translator:
        """By default, `weights` is the checkpoint that `options` names."""
        weights = weights or self.run.find_weights(options.checkpoint)
        model = self.load_frozen_model(weights, is_reverse)
        translator = self._create_translator(model, options, is_reverse)
        translator.text_config = translator.text_config._replace(corrector=read_corrector(weights))
        return translator

    def _create_translator(
        self, model: Model, options: SearchOptions, is_reverse: bool
    ) -> Translator:
        config = load_forward_config(self.run, self.config, self.tokenizer)
        languages, graphs = get_config_languages(self.config), self.hardware.cuda_graphs
        if is_reverse:  # the other fields describe the forward direction
            config = InferenceConfig(writes_bytes=config.reads_bytes)
            languages = Languages(languages.target, languages.source)
        elif self.config.init is None and (
            options.checkpoint == "original" or self.config.source_text is not None
        ):
            return _create_pretrained_translator(model, self.tokenizer, options, languages, graphs)
        side, max_length = TARGET if is_reverse else SOURCE, self.config.max_length
        return Translator(
            model, self.tokenizer, options, max_length, side, config, graphs, languages
        )

    def load_stage_translator(self, spec: StageSpec, options: SearchOptions) -> Translator:
        weights = self.run.get_checkpoints(spec.name).final
        return self.load_translator(options, weights, spec.is_reverse)


def get_model_languages(name: str, options: PretrainedOptions) -> Languages:
    """Return the languages of a run or a CTranslate2 export, or else those of `options`."""
    requested = Languages(options.source_lang, options.target_lang)
    if run := find_run(name):
        languages = get_config_languages(run.read_config())
    elif is_ctranslate2_model(name) and (settings := read_export_settings(Path(name))):
        languages = Languages(settings.source_lang, settings.target_lang)
    else:
        return requested
    for language, trained in zip(requested, languages, strict=True):
        if language and trained and not is_same_language(language, trained):
            raise UserError(f"{name} was trained for {trained}, not {language}; drop that flag")
    if options.source_prefix is not None:
        raise UserError(f"{name} keeps the prefix of its training; leave out --source-prefix")
    return languages


def validate_pretrained_name(name: str) -> None:
    path = Path(name)
    # A mistyped path must not be sent to the hub.
    is_hub_name = _HUB_NAME.fullmatch(name) and not Path(path.parts[0]).exists()
    is_model = any((path / file).is_file() for file in ("config.json", "adapter_config.json"))
    if not is_model and not (is_hub_name and find_spec("transformers")):
        raise UserError(
            f"{name} is not a run directory; name the --out of a training or, with the hf extra, "
            "a Hugging Face model's directory or a hub name such as google-t5/t5-small"
        )


def _validate_no_checkpoint(name: str, search: SearchOptions) -> None:
    if search.checkpoint != "final":
        raise UserError(f"{name} is a pretrained model, with no stages; leave out --checkpoint")


def load_pretrained_translator(
    name: str, hardware: Hardware, search: SearchOptions, options: PretrainedOptions
) -> Translator:
    """`name` is a Transformers model's directory, or its name on the hub."""
    validate_pretrained_name(name)
    _validate_no_checkpoint(name, search)
    network, hf_tokenizer, tags = load_original(name, options)
    tokenizer = PretrainedTokenizer(hf_tokenizer, PretrainedSetup(tags, False), Path(name))
    model = freeze_model(PretrainedModel(network), hardware)
    languages = Languages(options.source_lang, options.target_lang)
    return _create_pretrained_translator(model, tokenizer, search, languages, hardware.cuda_graphs)


def open_model(
    name: str, hardware: Hardware, search: SearchOptions, options: PretrainedOptions
) -> TextTranslator:
    """`name` is a run directory, a CTranslate2 directory or a pretrained model."""
    if run := find_run(name):
        weights = run.find_weights(search.checkpoint)
        return RunContext(run, run.read_config(), hardware).load_translator(search, weights)
    if is_ctranslate2_model(name):
        _validate_no_checkpoint(name, search)
        return load_ctranslate2(Path(name), hardware.device, search, options)
    return load_pretrained_translator(name, hardware, search, options)
