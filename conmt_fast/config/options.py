"""The user's options: the one source of flags, TOML keys, fixed defaults and help.

None leaves an option unset, for defaults.py to choose from the corpus and the device. A group's
docstring is its heading in `--help`.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from conmt_fast.config import registry

Precision = Literal["auto", "fp32", "bf16", "fp16"]
PerturbationName = Literal[
    "typo",
    "lower",
    "capitals",
    "title",
    "punctuation",
    "accents",
    "joined",
    "split",
    "elongated",
    "emphasis",
    "multiple",
]
REVERSE_SAMPLERS = ("back-translation", "paper")  # they need a reverse model
BUILT_IN_SAMPLERS = (*REVERSE_SAMPLERS, "slips")
SOURCE_TEXT_METHOD = "self-distil"
DEFAULT_SLIP_RATE = 0.5
# These locate one job. A run does not store them, since they would redirect the next job.
JOB_OPTIONS = ("out", "device", "kernels")

_FRACTION: dict[str, Any] = {"min": 0, "max": 1}
_DROPOUT: dict[str, Any] = {"min": 0, "below": 1}


def option(default: Any, help: str, metavar: str | None = None, **constraints: Any) -> Any:
    """`constraints` are `min`, `max`, `below` (an exclusive bound), `allow_inf` and `choices`."""
    return field(default=default, metadata={"help": help, "metavar": metavar, **constraints})


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """tables"""

    source_column: str | None = option(
        None, "Read a table's sources from the column with this name, or number from 1.", "COLUMN"
    )
    target_column: str | None = option(
        None, "Read a table's targets from the column with this name, or number from 1.", "COLUMN"
    )


@dataclass(frozen=True, kw_only=True)
class DataOptions(ColumnOptions):
    """data"""

    train: tuple[str, ...] = option(
        (), "Train on a source and a target file, or one table, for each corpus.", "FILE"
    )
    source_text: str | None = option(
        None, "Make --pretrained or --init robust from this text, with no translations.", "FILE"
    )
    typed: tuple[str, ...] = option(
        (), "Learn slips from two files: lines as they were typed, and then as corrected.", "FILE"
    )
    valid: tuple[str, ...] = option(
        (), "Validate on these files. Without them, some training pairs are held out.", "FILE"
    )
    example: bool = option(False, "Train on the built-in synthetic corpus.")
    equivalents: str | None = option(
        None, "Read your paraphrases: a JSON list of strings for each training line.", "FILE.jsonl"
    )
    monolingual: str | None = option(
        None, "Back-translate this target-language text, and train on it too.", "FILE"
    )
    distil: str | None = option(
        None, "Replace the targets with a run's or a pretrained model's translations.", "MODEL"
    )
    source_lang: str | None = option(
        None, "Name each corpus's source language, as in de or de,fr, if its files do not.", "L"
    )
    target_lang: str | None = option(None, "Name the target language, if the files do not.", "L")
    vocab: str | None = option(None, "Tokenize with this SentencePiece model.", "FILE.model")
    vocab_size: int | None = option(
        None, "Learn this many BPE pieces for all languages, plus 256 bytes.", min=8, max=10**6
    )
    case_marks: bool = option(True, "Encode capitals as marks on lower-case pieces.")
    max_length: int = option(256, "Drop pairs with more pieces on a side.", min=2, max=4096)


def list_input_files(options: DataOptions) -> list[str]:
    optional = (options.source_text, options.equivalents, options.monolingual, options.vocab)
    return [*options.train, *options.valid, *options.typed, *filter(None, optional)]


@dataclass(frozen=True, kw_only=True)
class MixingOptions:
    """mixing corpora"""

    sampling: Literal["proportional", "uniform", "temperature"] = option(
        "proportional", "Choose how an epoch is divided among several corpora."
    )
    temperature: float = option(5.0, "Sample a corpus in proportion to size^(1/X).", min=0.1)
    upsample: float = option(
        1.0, "Repeat each real pair this often beside back-translations.", min=1, max=1000
    )
    tag_synthetic: bool = option(False, "Put a tag before each back-translated source.")
    copy_share: float | None = option(
        None, "Add this many examples of copying URLs and numbers for each pair.", min=0, below=1
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """model"""

    arch: Literal["tiny", "base", "big", "deep"] | None = option(
        None, "Choose the size of the Transformer."
    )
    width: int | None = option(None, "Override the hidden size of --arch.", min=32, max=8192)
    norm: Literal["pre", "post"] = option("pre", "Put LayerNorm before or after each sublayer.")
    decoder: str = option(
        "autoregressive", "Decode token by token, or in parallel.", choices=registry.DECODERS
    )
    pretrained: str | None = option(
        None, "Fine-tune this Hugging Face mBART, Marian, M2M-100, NLLB or T5.", "NAME_OR_DIR"
    )
    source_prefix: str | None = option(
        None, "Put this text before a pretrained model's sources, in place of T5's task.", "TEXT"
    )
    lora: int | None = option(
        None, "Train only LoRA adapters of this rank in the pretrained model.", min=1, max=1024
    )
    dropout: float | None = option(None, "Drop out embeddings and sublayer outputs.", **_DROPOUT)
    feed_forward_dropout: float = option(0.0, "Drop out feed-forward activations.", **_DROPOUT)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """training, in every stage"""

    max_steps: int | None = option(None, "Limit each stage to this many updates.", min=1)
    time_budget: str | None = option(
        None,
        "Choose the step counts so that the run takes about this long, as in 30m or 2h.",
        "TIME",
    )
    base_steps: int | None = option(
        None, "Run this many updates of stage 1, which is plain training; 0 skips it.", min=0
    )
    reverse_steps: int | None = option(
        None, "Run this many updates of the target-to-source model.", min=1
    )
    batch_tokens: int | None = option(None, "Put this many target tokens in a micro-batch.", min=1)
    accumulate: int = option(1, "Sum this many micro-batches on each rank per update.", min=1)
    lr: float | None = option(None, "Set the peak learning rate of stage 1.", min=0)
    warmup: int | None = option(None, "Reach stage 1's peak rate after this many updates.", min=1)
    schedule: Literal["linear", "inverse-sqrt"] = option("linear", "Choose how the rate decays.")
    label_smoothing: float = option(0.1, "Smooth the labels of the cross-entropy.", min=0, below=1)
    slips: tuple[PerturbationName, ...] = option(
        get_args(PerturbationName), "Draw these kinds of slip (a typing perturbation).", "KIND"
    )
    base_slip_rate: float | None = option(
        None, "Perturb this fraction of the sources in stage 1.", **_FRACTION
    )
    seed: int = option(1, "Seed every random choice.", min=0)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """optimizer"""

    optimizer: str | None = option(None, "Choose the optimizer.", choices=registry.OPTIMIZERS)
    muon_lr_ratio: float = option(2.0, "Multiply the rate by this for Muon's matrices.", min=0)
    beta1: float = option(0.9, "Set the decay of Adam's first moment.", min=0, below=1)
    beta2: float = option(0.98, "Set the decay of Adam's second moment.", min=0, below=1)
    weight_decay: float | None = option(None, "Set the decoupled weight decay.", min=0)
    clip_norm: float = option(1.0, "Clip the gradient to this norm; 0 does not clip.", min=0)


@dataclass(frozen=True, kw_only=True)
class Stage2Options:
    """stage 2, which trains for consistency"""

    method: str = option(
        "caml", "Choose the training method; nll is plain training.", choices=registry.METHODS
    )
    init: str | None = option(None, "Take stage 1 from this run, finished or not.", "RUN")
    meta_steps: int | None = option(None, "Run this many updates of stage 2.", min=0)
    meta_lr: float | None = option(None, "Set the peak learning rate of stage 2.", min=0)
    meta_dropout: float | None = option(None, "Replace --dropout in stage 2.", **_DROPOUT)
    meta_start: Literal["restart", "continue"] = option(
        "restart", "Restart the optimizer and the schedule, or continue those of stage 1."
    )


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    """the losses of stage 2"""

    teacher: Literal["mutual", "base"] = option(
        "mutual", "Match the model's own prediction on the clean source, or a frozen stage 1's."
    )
    kl_weight: float | None = option(
        None, "Weight the KL divergence between the two predictions (L_W).", min=0
    )
    sentence_weight: float = option(
        0.0, "Weight the loss of reconstructing a source from its paraphrase (L_S).", min=0
    )
    equivalent_weight: float = option(1.0, "Weight the cross-entropy on the paraphrase.", min=0)
    slip_rate: float | None = option(
        None, "Perturb this fraction of the paraphrases, or of --source-text.", **_FRACTION
    )
    cutoff: float = option(0.05, "Zero this fraction of the tokens in simcut.", **_DROPOUT)
    equivalent_cutoff: float = option(
        0.0, "Zero this fraction of the tokens in the paraphrase's pass.", **_DROPOUT
    )
    inner_steps: int = option(
        1, "Adapt a copy of the weights by this many steps before each update.", min=1, max=1000
    )
    inner_share: float = option(
        0.0625, "Use this fraction of the batch, rounded to 1/n, per inner step.", min=0.001, max=1
    )
    inner_lr_ratio: float = option(0.1, "Multiply the rate by this for the inner steps.", min=0)
    inner_teacher: Literal["original", "equivalent"] = option(
        "original", "Let an inner step's teacher read the source, or another paraphrase."
    )
    inner_nll: bool = option(False, "Add the paraphrase's cross-entropy to the inner loss.")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """generating paraphrases"""

    sampler: str | None = option(
        None, "Paraphrase by back-translation, slips, paper, or your MODULE:FUNCTION.", "NAME"
    )
    pool_size: int | None = option(None, "Keep this many paraphrases per source.", min=1, max=100)
    candidates: int | None = option(None, "Select them from this many samples.", min=1, max=100)
    sampler_temperature: float = option(0.8, "Back-translate at this temperature.", min=0.01)
    tolerance: float | None = option(
        None,
        "Drop a back-translation that costs more nats per target token; inf keeps all.",
        min=0,
        allow_inf=True,
    )
    replace_rate: float = option(0.2, "Replace this fraction of words, in paper.", min=0, below=1)
    similar_words: int = option(
        100, "Draw a replacement from this many similar words, in paper.", min=1, max=1000
    )
    noise: float = option(1.0, "Add noise of this deviation to the embeddings, in paper.", min=0)


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """hardware"""

    device: str = option("auto", "Run on this torch device; auto prefers a CUDA GPU.")
    precision: Precision = option("auto", "Compute in this type; auto is the fastest safe one.")
    kernels: Literal["auto", "cpu", "cuda", "triton", "reference"] = option(
        "auto", "Choose the back end of the fused ops."
    )
    cuda_graphs: bool = option(True, "Replay updates and decoding steps as CUDA graphs.")


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """validation and checkpoints, which may change on resuming"""

    out: str | None = option(None, "Write the run to this directory, or resume it there.", "RUN")
    recompute: bool = option(False, "Save memory by recomputing each layer in the backward pass.")
    valid_every: int | None = option(None, "Validate after this many updates.", min=1)
    patience: int | None = option(
        None, "End a stage after this many validations with no improvement.", min=1
    )
    average: int = option(5, "Average up to this many of the best checkpoints.", min=1)
    save_every: int | None = option(None, "Save a checkpoint after this many updates.", min=1)
    log_every: int = option(50, "Add a line to metrics.jsonl after this many updates.", min=1)
    tensorboard: bool = option(False, "Log to RUN/tensorboard too.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    LoopOptions,
    DeviceOptions,
    SamplingOptions,
    MethodOptions,
    Stage2Options,
    OptimizerOptions,
    TrainingOptions,
    ModelOptions,
    MixingOptions,
    DataOptions,
):
    """All the options of `train`, as the user gave them."""

    def get_group[Group](self, group: type[Group]) -> Group:
        """Return the dataclass `group`, with the values of the fields of the same names."""
        return group(**{f.name: getattr(self, f.name) for f in fields(group)})  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """weights"""

    checkpoint: Literal["final", "base", "meta", "original"] = option(
        "final", "Load the final model, stage 1 (base), stage 2 (meta), or the pretrained original."
    )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(CheckpointOptions):
    """translation"""

    beam: int = option(
        5, "Keep this many hypotheses, or Mask-Predict lengths; 1 is greedy.", min=1, max=100
    )
    length_penalty: float = option(1.0, "Divide log-probabilities by length^X.", min=0, below=10)
    iterations: int = option(4, "Run this many passes of Mask-Predict.", min=1, max=1000)
    glossary: str | None = option(
        None, "Translate terms as this table says: a source and a target term per row.", "FILE"
    )


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions:
    """a pretrained model"""

    source_lang: str | None = option(None, "Translate from this language.", "L")
    target_lang: str | None = option(None, "Translate into this language.", "L")
    source_prefix: str | None = option(
        None, "Put this text before each source, in place of T5's task.", "TEXT"
    )


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """BLEU"""

    target_lang: str | None = option(
        None, "Name the target language, which selects the tokenizer of BLEU.", "L"
    )
    tokenize: Literal["13a", "intl", "zh", "char", "none"] | None = option(
        None, "Choose sacreBLEU's tokenizer; none is for tokenized text."
    )
    lowercase: bool = option(False, "Ignore case.")
