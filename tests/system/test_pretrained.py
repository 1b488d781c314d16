"""Fine-tuning Hugging Face models, against Transformers' own loss and search."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import exported
import factories
from conmt_fast import api
from conmt_fast.config.options import PretrainedOptions, SearchOptions
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus
from conmt_fast.data.tokenizers.base import SOURCE
from conmt_fast.inference.translator import Translator
from conmt_fast.models.config import DropoutConfig
from conmt_fast.models.pretrained import PretrainedModel
from conmt_fast.models.pretrained_files import load_network
from conmt_fast.pipeline import preparation, validation
from conmt_fast.pipeline.context import open_model
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.training import methods
from conmt_fast.training.batch import BatchRequirements
from conmt_fast.training.collator import Collator, MicroBatchSample
from conmt_fast.training.losses import Student
from conmt_kernels import default_backend
from conmt_kernels.backends import cuda
from conmt_kernels.backends.interface import record_launches
from conmt_kernels.backends.primitives import Attention, TopKLogProbs
from conmt_kernels.layers import use_dropout_seed
from reference import compute_relative_error

transformers = pytest.importorskip("transformers")
import pretrained_factories  # noqa: E402


def load_tokenizer(directory, **languages):
    options = PretrainedOptions(**languages)
    return open_model(str(directory), factories.FP32, SearchOptions(), options).tokenizer


def read_sample(texts):
    return [(texts / name).read_text().splitlines()[:6] for name in ("train.de", "train.en")]


@pytest.fixture(autouse=True)
def select_last_stage(monkeypatch):
    """A random model does not improve, so validation would select the original."""
    monkeypatch.setattr(validation, "select_best_stage", lambda stages: list(stages)[-1])


def load_hf_tokenizer(family, directory):
    codes = {"de_DE": "en_XX", "de": "en", "deu_Latn": "eng_Latn"}
    source = pretrained_factories.LANGUAGES.get(family)
    languages = {"src_lang": source, "tgt_lang": codes[source]} if source else {}
    return transformers.AutoTokenizer.from_pretrained(directory, **languages)


def add_task_prefix(family, sources):
    prefix = "translate German to English: " * family.startswith(pretrained_factories.T5_VARIANTS)
    return [prefix + text for text in sources]


@pytest.mark.parametrize("family", [*pretrained_factories.FAMILIES, "byt5"])
def test_loss_and_gradient_equal_those_of_transformers(family, texts, tmp_path):
    directory, (sources, targets) = (
        pretrained_factories.save(family, tmp_path / "m", texts),
        read_sample(texts),
    )
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).eval()
    hf_tokenizer = load_hf_tokenizer(family, directory)
    inputs = hf_tokenizer(
        add_task_prefix(family, sources), text_target=targets, padding=True, return_tensors="pt"
    )
    inputs["labels"][inputs["labels"] == hf_tokenizer.pad_token_id] = -100
    expected = hf_model(**inputs).loss
    expected.backward()

    config = factories.create_config(label_smoothing=0)
    tokenizer = load_tokenizer(directory, source_lang="de", target_lang="en")
    sides = (
        PackedSequences.from_lists(tokenizer.encode(text, side))
        for side, text in enumerate(read_sample(texts))
    )
    assert tokenizer.decode(tokenizer.encode(targets, side=1)) == targets
    optimizer = factories.create_optimizer(
        Student(PretrainedModel(load_network(directory))), config, factories.FP32
    )
    collator = Collator(
        CorpusMixture(WeightedCorpus(ParallelCorpus(*sides))),
        optimizer.student.eval().model,
        BatchRequirements(),
        256,
    )
    batch_sample = MicroBatchSample(collator, np.arange(6), key=(0,), epoch=0)
    methods.backward_nll(optimizer, batch_sample.build_batch(batch_sample.compute_counts()), config)
    grads = optimizer.layout.get_views(optimizer.grads.clone())
    assert optimizer.step().to_dict()["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    expected_grads = {
        n: p.grad for n, p in hf_model.named_parameters() if f"model.network.{n}" in grads
    }
    assert len(expected_grads) == len(grads)
    actual = torch.cat([grads[f"model.network.{name}"].flatten() for name in expected_grads])
    assert (
        compute_relative_error(
            actual, torch.cat([grad.flatten() for grad in expected_grads.values()])
        )
        < 1e-4
    )


def encode_sample(model):
    sentences = factories.create_sequences(5, np.random.default_rng(0))
    return model.encode(model.pack_source(sentences)).states


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_dropout_applies_only_in_training(family, texts, tmp_path):
    directory = pretrained_factories.save(family, tmp_path / "m", texts)
    expected = encode_sample(PretrainedModel(load_network(directory)))
    for dropout in (DropoutConfig(0.3, 0.0), DropoutConfig(0.0, 0.3)):
        model = PretrainedModel(load_network(directory), dropout)
        assert compute_relative_error(encode_sample(model), expected) > 0.05
        assert torch.equal(encode_sample(model.eval()), expected)


@pytest.mark.parametrize("family", ["t5", "marian", "mbart"])
def test_recompute_gives_the_same_gradient_and_runs_each_layer_twice(family, texts, tmp_path):
    directory = pretrained_factories.save(family, tmp_path / "m", texts)
    data = CorpusMixture(WeightedCorpus(factories.create_corpus(6)))

    def run_backward(recompute):
        config = factories.create_config(recompute=recompute)
        model = PretrainedModel(load_network(directory), DropoutConfig(0.3, 0.3))
        optimizer = factories.create_optimizer(Student(model), config, factories.FP32)
        collator = Collator(data, optimizer.student.model, BatchRequirements(), 100)
        batch_sample = MicroBatchSample(collator, np.arange(6), key=(0,), epoch=0)
        batch = batch_sample.build_batch(batch_sample.compute_counts())
        with use_dropout_seed(batch.seed), record_launches() as launches:
            methods.backward_nll(optimizer, batch, config)
        return optimizer.grads, sum(type(launch.primitive) is Attention for launch in launches)

    expected, attention_count = run_backward(recompute=False)
    actual, recomputed_attention_count = run_backward(recompute=True)
    assert recomputed_attention_count == 2 * attention_count > 0
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_residual_of_t5_may_exceed_the_range_of_fp16(backend, texts, tmp_path):
    model = PretrainedModel(
        load_network(pretrained_factories.save("t5", tmp_path / "m", texts))
    ).requires_grad_(False)
    model.network.shared.weight[:, 0] = 65_000
    for block in model.network.encoder.block:
        block.layer[0].SelfAttention.o.weight[0] *= 20_000
    expected = encode_sample(model)
    with default_backend(backend):
        assert compute_relative_error(encode_sample(model.half()), expected) < 0.01


@pytest.mark.parametrize("backend", ["cpu", "reference", "cuda"])
@pytest.mark.parametrize("family", ["t5", "t5-untied"])
def test_a_t5_sublayer_beyond_the_range_of_fp16_is_not_clamped(family, backend, texts, tmp_path):
    model = PretrainedModel(load_network(pretrained_factories.save(family, tmp_path / "m", texts)))
    feed_forward = model.network.encoder.block[0].layer[1]
    with torch.no_grad():
        feed_forward.layer_norm.weight *= 30
        feed_forward.DenseReluDense.wo.weight *= 20_000
    weight = feed_forward.layer_norm.weight
    expected = encode_sample(model)
    grad_output = 256 * torch.randn_like(expected) * (expected != 0)  # zero on padding rows
    inputs = feed_forward.DenseReluDense(feed_forward.layer_norm(torch.randn(9, 32)))
    assert inputs.abs().max() > 2 * torch.finfo(torch.float16).max
    (expected_grad,) = torch.autograd.grad(expected, weight, grad_output)
    with default_backend(backend), cuda.enable_emulation():
        actual = encode_sample(model.half())
        (actual_grad,) = torch.autograd.grad(actual, weight, grad_output.half())
    assert compute_relative_error(actual, expected) < 0.01
    assert compute_relative_error(actual_grad, expected_grad) < 0.05


def test_gpu_kernels_search_over_a_padded_copy_of_an_odd_vocabulary(texts, tmp_path):
    directory = pretrained_factories.save("marian", tmp_path / "m", texts, lively=True)

    def search():
        options = SearchOptions(beam=2)
        translator = open_model(str(directory), factories.FP32, options, PretrainedOptions())
        translator.get_max_lengths = lambda lengths: 0 * lengths + 4
        (hypotheses,) = translator.search_ids(PackedSequences.from_lists([[5, 9, 7, 0]]), n_best=2)
        return hypotheses

    expected = search()
    with default_backend("cuda"), cuda.enable_emulation(), record_launches() as launches:
        assert search() == [(pytest.approx(score, rel=1e-4), ids) for score, ids in expected]
    selections = [x.primitive for x in launches if isinstance(x.primitive, TopKLogProbs)]
    assert {(x.vocab_size % 8 > 0, x.row_stride % 64) for x in selections} == {(True, 0)}


def write_corpus(texts, directory, suffixes=("de", "en"), pair_count=20):
    """Return train's options. The validation pair is short, since a random model emits no EOS."""
    train = [directory / f"train.{suffix}" for suffix in suffixes]
    for path, side in zip(train, ("de", "en"), strict=True):
        path.write_text("\n".join((texts / f"train.{side}").read_text().splitlines()[:pair_count]))
    (directory / "valid.tsv").write_text("der Mann\tthe man")
    return {"train": train, "valid": [directory / "valid.tsv"], "precision": "fp32"}


def create_long_sources(texts):
    first, second = read_sample(texts)[0][:2]
    return [first, f"{second[:20]} </s> <unk> eng_Latn"]


def translate_greedily(run, sources):
    return api.load(run, beam=1, precision="fp32").translate(sources)


def assert_same_log_probability(run):
    """A random model's greedy output can hide a small change in its weights."""
    translator = factories.open_context(RunDirectory(run)).load_translator(SearchOptions())
    source, target = (translator.tokenizer.encode(["der Mann " * 12], side) for side in (0, 1))
    (actual,) = translator.compute_log_probs(
        PackedSequences.from_lists(source), PackedSequences.from_lists(target)
    )
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "hf")
    loss = hf_model(input_ids=torch.tensor(source), labels=torch.tensor(target)).loss
    assert -actual / len(target[0]) == pytest.approx(loss.item(), rel=1e-5)


def assert_exports_match_run(run, sources):
    pytest.importorskip("ctranslate2")
    expected = translate_greedily(run, sources)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "hf")
    assert len(tokenizer.tokenize(sources[0])) > 20
    assert len(tokenizer.tokenize(expected[0])) > 20
    assert_same_log_probability(run)
    assert exported.translate_lines(run / "hf", sources) == expected
    converted = exported.export_run(run, "ctranslate2", run.with_name(f"{run.name}-converted"))
    assert exported.translate_lines(converted, sources) == expected
    is_t5 = transformers.AutoConfig.from_pretrained(run / "hf").model_type in ("t5", "mt5")
    config = json.loads((converted / "config.json").read_text())
    assert config.get("requires_float32_activations", False) == is_t5


def load_hf_weights(directory):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).state_dict()


BASELINE = {"method": "nll", "meta_steps": 0}
STAGE_2 = {
    "t5": {"source_prefix": "``` {a} '\n```python"},
    "marian": {"sampler": "back-translation", "base_steps": 3},
    "mbart": {"sampler": "paper", "sentence_weight": 0.5, "teacher": "base"},
}


@pytest.mark.parametrize("family", [*pretrained_factories.FAMILIES, "byt5", "madlad"])
def test_exports_match_the_run_after_updates(family, texts, tmp_path):
    directory = pretrained_factories.save(family, tmp_path / "m", texts, lively=True)
    run = tmp_path / "run"
    options = {"max_steps": 3, "lr": 0.001, "pool_size": 1} | STAGE_2.get(family, BASELINE)
    api.train(
        out=run, pretrained=directory, **write_corpus(texts, tmp_path, pair_count=8), **options
    )

    before = load_hf_weights(directory)
    after = load_hf_weights(run / "hf")
    assert 0 < compute_relative_error(after["lm_head.weight"], before["lm_head.weight"]) < 0.2
    assert_exports_match_run(run, create_long_sources(texts))
    if family == "marian":  # Transformers' next save and CTranslate2's converter assume these
        assert all(torch.equal(after[name], before[name]) for name in before if "positions" in name)
        assert not after["model.shared.weight"][-1].any()


@pytest.mark.parametrize(
    "family, side, prefix, expected_log",
    [
        ("nllb", "target", ["spa_Latn"], "eng_Latn (English) to spa_Latn (Spanish)"),
        ("marian-tags", "source", [">>spa<<"], ">>spa<<"),
    ],
)
def test_spanish_is_trained_as_spanish(family, side, prefix, expected_log, texts, tmp_path, capsys):
    directory = pretrained_factories.save(family, tmp_path / "m", texts)
    run = tmp_path / "run"
    files = write_corpus(texts, tmp_path, suffixes=("en", "es"), pair_count=10)
    api.train(out=run, pretrained=directory, max_steps=1, **files, **BASELINE)
    assert expected_log in capsys.readouterr().err
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    for ids in PackedSequences.load(run / f"data/train.{side}").tolist():
        assert tokenizer.convert_ids_to_tokens(ids[:1]) == prefix


@pytest.mark.parametrize("family", ["marian", "nllb"])
def test_a_run_of_format_1_keeps_what_it_was_trained_with(family, texts, tmp_path, monkeypatch):
    directory = pretrained_factories.save(family, tmp_path / "m", texts, lively=True)
    run = tmp_path / "run"
    files = write_corpus(texts, tmp_path, suffixes=("deu", "es"), pair_count=10)
    options = {"max_steps": 2, "lr": 0.005} | files | BASELINE
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "write_setup", lambda directory, setup: None)
        api.train(out=run, pretrained=directory, **options)

    if family == "marian":
        name = "model.decoder.embed_positions.weight"
        assert (
            compute_relative_error(
                load_hf_weights(run / "hf")[name], load_hf_weights(directory)[name]
            )
            > 0.001
        )
    else:
        code = transformers.GenerationConfig.from_pretrained(run / "hf").forced_bos_token_id
        assert transformers.AutoTokenizer.from_pretrained(directory).decode(code) == "est_Latn"
    sources = create_long_sources(texts)
    assert_exports_match_run(run, sources)
    api.train(init=run, out=tmp_path / "child", **options)
    assert translate_greedily(tmp_path / "child", ["der Mann"]) == translate_greedily(
        run, ["der Mann"]
    )


def test_a_special_token_in_a_sentence_is_text(texts, tmp_path):
    directory = pretrained_factories.save("mbart50", tmp_path / "m", texts)
    tokenizer = load_tokenizer(directory, source_lang="de", target_lang="en")
    (ids,) = tokenizer.tokenize(["der </s> Mann <pad> en_XX"], SOURCE)
    assert set(ids) & set(tokenizer.hf_tokenizer.all_special_ids) <= {tokenizer.unk_id}


def test_init_inherits_the_pretrained_model_and_its_position_limit(texts, tmp_path):
    directory = pretrained_factories.save("mbart", tmp_path / "m", texts)
    first, second = tmp_path / "first", tmp_path / "second"
    options = write_corpus(texts, tmp_path, pair_count=10) | {"method": "nll"}
    api.train(pretrained=directory, out=first, max_steps=1, **options)
    with pytest.raises(UserError, match="up to 1024 pieces; add --max-length 1024"):
        api.train(init=first, out=second, max_length=1025, **options)
    api.train(init=first, out=second, meta_steps=0, **options)
    assert translate_greedily(first, read_sample(texts)[0][:2]) == translate_greedily(
        second, read_sample(texts)[0][:2]
    )


def test_a_single_translation_has_its_score(texts, tmp_path):
    directory = pretrained_factories.save("marian", tmp_path / "m", texts)
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).eval()
    tokenizer = load_tokenizer(directory)
    model = PretrainedModel(load_network(directory)).requires_grad_(False).eval()
    translator = Translator(model, tokenizer, SearchOptions(beam=1), max_length=256)
    (source,) = tokenizer.encode(["der Mann"])
    target = [*translator.translate_ids(PackedSequences.from_lists([source]))[0], tokenizer.eos_id]
    loss = hf_model(input_ids=torch.tensor([source]), labels=torch.tensor([target])).loss
    ((translation,),) = translator.translate_n_best(["der Mann"], 1)
    assert translation.score == pytest.approx(-loss.item(), rel=1e-4)


def test_an_unsupported_or_incomplete_model_raises(texts, tmp_path):
    directory = pretrained_factories.save("mbart", tmp_path / "m", texts)
    options = {"train": [texts / "train.de", texts / "train.en"], "out": tmp_path / "run"}
    with pytest.raises(UserError, match="--source-lang must be one of"):
        api.train(pretrained=directory, source_lang="xx", **options)
    with pytest.raises(UserError, match="up to 1024 pieces; add --max-length 1024"):
        api.train(pretrained=directory, max_length=1025, **options)
    tensors = load_file(directory / "model.safetensors")
    encoder = {name: tensor for name, tensor in tensors.items() if "decoder" not in name}
    save_file(encoder, directory / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks .* weights, such as model.decoder"):
        api.train(pretrained=directory, **options)
    (directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match="cannot be loaded"):
        api.train(pretrained=directory, **options)
    transformers.BertConfig().save_pretrained(directory)
    with pytest.raises(UserError, match="is a bert"):
        api.train(pretrained=directory, **options)


def test_marian_needs_a_tag_its_own_direction_and_one_vocabulary(texts, tmp_path):
    directory = pretrained_factories.save("marian-tags", tmp_path / "m", texts)
    options = write_corpus(texts, tmp_path, ("de", "fi")) | {"out": tmp_path / "run"}
    with pytest.raises(UserError, match=r"--target-lang must be one of .* deu, "):
        api.train(pretrained=directory, **options)
    files = [
        str(directory / name) for name in ("source.spm", "target.spm", "vocab.json", "vocab.json")
    ]
    direction = {"source_lang": "fin", "target_lang": "deu"}
    transformers.MarianTokenizer(*files[:3], **direction).save_pretrained(directory)
    with pytest.raises(UserError, match="translates fin to deu only"):
        api.train(pretrained=directory, **options)
    transformers.MarianTokenizer(*files, separate_vocabs=True).save_pretrained(directory)
    with pytest.raises(UserError, match="separate_vocabs"):
        api.train(pretrained=directory, **options)
