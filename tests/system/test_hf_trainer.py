"""Compares `ConsistencyTrainer` with a float64 reference implementation of its loss."""

import copy
import json
import runpy
import statistics
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from conmt_fast.runtime.errors import UserError
from reference import compute_relative_error

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
import hf_factories  # noqa: E402
import pretrained_factories  # noqa: E402
from conmt_fast.hf import ConsistencyTrainer, RewordingCollator  # noqa: E402

ROOT = Path(__file__).parents[2]


def compute_log_probs(model, tokenizer, source, target):
    prompt = tokenizer(hf_factories.PROMPT.replace("{source}", source))["input_ids"]
    if model.config.is_encoder_decoder:
        labels = tokenizer(text_target=target)["input_ids"]
        logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([labels])).logits
        return logits[0].log_softmax(-1), labels
    labels = [*tokenizer(target, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    logits = model(input_ids=torch.tensor([prompt + labels])).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1), labels


def compute_reference_loss(model, tokenizer, examples):
    """Return the mean loss, computed one sentence at a time without padding."""

    def compute_nll(log_probs, labels):
        return -(0.9 * log_probs[range(len(labels)), labels] + 0.1 * log_probs.mean(1)).sum()

    total = token_count = 0
    for example in examples:
        p, labels = compute_log_probs(model, tokenizer, example["source"], example["target"])
        q, _ = compute_log_probs(model, tokenizer, example["equivalents"][0], example["target"])
        total += (
            compute_nll(p, labels) + 0.5 * compute_nll(q, labels) + 0.7 * (p.exp() * (p - q)).sum()
        )
        token_count += len(labels)
    return total / token_count


def compute_expected_step(model, tokenizer, examples):
    reference_model = copy.deepcopy(model).double().eval()
    loss = compute_reference_loss(reference_model, tokenizer, examples)
    loss.backward()
    return loss.item(), {
        n: p.grad for n, p in reference_model.named_parameters() if p.grad is not None
    }


def assert_update_equals(gradient, before, after):
    deltas = torch.cat([(before[name] - after[name]).flatten() for name in gradient])
    assert (
        compute_relative_error(deltas, torch.cat([grad.flatten() for grad in gradient.values()]))
        < 2e-4
    )


@pytest.mark.parametrize(
    "family, with_lora, arguments",
    [
        ("llama", False, {"per_device_train_batch_size": 8}),
        ("llama", True, {"gradient_accumulation_steps": 4, "activation_checkpointing": True}),
        ("t5", True, {"gradient_accumulation_steps": 4}),
        ("marian", False, {"gradient_accumulation_steps": 4, "activation_checkpointing": True}),
        ("gemma2", False, {"gradient_accumulation_steps": 4}),
        ("granite", True, {"per_device_train_batch_size": 8}),
        ("nllb", False, {"per_device_train_batch_size": 8}),
        (
            "t5",
            False,
            {"gradient_accumulation_steps": 4, "train_sampling_strategy": "group_by_length"},
        ),
        (
            "t5",
            False,
            {"gradient_accumulation_steps": 4, "train_sampling_strategy": "batch_rebalance"},
        ),
    ],
)
def test_step_matches_reference(family, with_lora, arguments, texts, tmp_path):
    model, tokenizer = hf_factories.create_model_and_tokenizer(family, texts, tmp_path)
    if with_lora:
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    examples = hf_factories.load_examples(texts)
    trainer = hf_factories.create_one_step_trainer(
        model, tokenizer, examples, tmp_path, **arguments
    )
    loss, gradient = compute_expected_step(model, tokenizer, examples)
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-4)
    assert_update_equals(gradient, before, dict(model.named_parameters()))
    assert 0 < trainer.evaluate(examples)["eval_loss"] < loss


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.slow
def test_two_ranks_take_the_same_step_and_report_the_same_eval_loss(family, texts, tmp_path):
    model, tokenizer = hf_factories.create_model_and_tokenizer(family, texts, tmp_path)
    model.save_pretrained(tmp_path / "before")
    tokenizer.save_pretrained(tmp_path / "before")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=2", hf_factories.__file__, texts, tmp_path]
    subprocess.run([sys.executable, *launch, *script], check=True)
    _, gradient = compute_expected_step(model, tokenizer, hf_factories.load_examples(texts))
    assert_update_equals(
        gradient, model.state_dict(), load_file(tmp_path / "after/model.safetensors")
    )
    trained = type(model).from_pretrained(tmp_path / "after").double()
    losses = []
    for example in hf_factories.load_examples(texts):
        log_probs, labels = compute_log_probs(
            trained, tokenizer, example["source"], example["target"]
        )
        losses.append(-log_probs[range(len(labels)), labels].mean().item())
    metrics = json.loads((tmp_path / "out/eval_results.json").read_text())
    assert metrics["eval_loss"] == pytest.approx(statistics.mean(losses), rel=1e-4)


def test_collator_resamples_perturbations_and_calls_sampler(texts, tmp_path):
    _, tokenizer = hf_factories.create_model_and_tokenizer("llama", texts, tmp_path)
    example = {"source": "Der Arzt kauft ein Auto.", "target": "The doctor buys a car."}

    def sample_paraphrase(**options):
        batch = RewordingCollator(tokenizer, causal=False, **options)([example])
        return tokenizer.decode(batch["reworded_input_ids"][0], skip_special_tokens=True)

    assert len({sample_paraphrase() for _ in range(10)}) > 5
    assert sample_paraphrase(slips=["lower"]) == "der arzt kauft ein auto."
    assert sample_paraphrase(sampler=lambda *_: [["ein Auto"]], slip_rate=0) == "ein Auto"
    typed = tmp_path / "typed.de", tmp_path / "clean.de"
    for path, line in zip(typed, ("Er kauft nen Hut.", "Er kauft ein Hut."), strict=True):
        path.write_text(line)
    assert any(" nen " in sample_paraphrase(typed=typed) for _ in range(20))


class ExampleStream(torch.utils.data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def test_out_of_vocabulary_targets_are_dropped_and_too_many_raise(texts, tmp_path, capsys):
    model, tokenizer = hf_factories.create_model_and_tokenizer("t5", texts, tmp_path)
    examples = hf_factories.load_examples(texts)
    czech = [{"source": "der Mann", "target": "der muž"}]
    expected, _ = compute_expected_step(model, tokenizer, examples)

    def train(dataset):
        arguments = {"per_device_train_batch_size": 9}
        return hf_factories.create_one_step_trainer(
            model, tokenizer, dataset, tmp_path, **arguments
        ).train()

    assert train(examples[:3] + czech + examples[3:]).training_loss == pytest.approx(
        expected, rel=1e-4
    )
    assert (
        "dropped 1 of 9 examples, whose targets are out of vocabulary: ž" in capsys.readouterr().err
    )
    with pytest.raises(UserError, match=r"8 of 16 targets are out of vocabulary: ž \(U\+017E\)"):
        train(examples + czech * 8)
    with pytest.raises(UserError, match="has a target that is out of vocabulary"):
        train(ExampleStream(examples + czech))


def test_equivalents_may_be_a_string_an_array_or_missing(texts, tmp_path):
    _, tokenizer = hf_factories.create_model_and_tokenizer("t5", texts, tmp_path)
    collator = RewordingCollator(tokenizer, causal=False, slip_rate=0)

    def sample_paraphrase(value):
        batch = collator([{"source": "der Mann", "target": "the man", "equivalents": value}])
        return tokenizer.decode(batch["reworded_input_ids"][0], skip_special_tokens=True)

    for value in ("ein Auto", np.array(["ein Auto"] * 2), ("ein Auto", None, " ")):
        assert sample_paraphrase(value) == "ein Auto"
    for value in (None, float("nan"), "", np.array([])):
        assert sample_paraphrase(value) == "der Mann"
    for value in (3, [["ein Auto"]], {"de": "ein Auto"}):
        with pytest.raises(UserError, match="a string or a list of strings"):
            sample_paraphrase(value)
    with pytest.raises(UserError, match=r'"target" \(None\) must be a string'):
        collator([{"source": "der Mann", "target": None}])


@pytest.mark.parametrize("family", ["nllb", "mbart", "mbart50", "m2m100"])
def test_a_tokenizer_without_a_target_language_raises(family, texts, tmp_path):
    directory = pretrained_factories.save(family, tmp_path / "m", texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    for tokenizer.tgt_lang in (None, "German"):
        with pytest.raises(UserError, match=r"tokenizer\.tgt_lang"):
            RewordingCollator(tokenizer, causal=False)


def test_a_saved_marian_equals_the_trained_one(texts, tmp_path):
    model, tokenizer = hf_factories.create_model_and_tokenizer("marian", texts, tmp_path)
    examples = hf_factories.load_examples(texts)
    trainer = hf_factories.create_one_step_trainer(model, tokenizer, examples, tmp_path)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    saved = type(model).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_router_loss_of_mixtral_is_added(texts, tmp_path):
    model, tokenizer = hf_factories.create_model_and_tokenizer("mixtral", texts, tmp_path)
    model.config.output_router_logits = True
    example = {"source": "der Mann", "target": "the man", "equivalents": ["der Mann"]}
    reference_model = copy.deepcopy(model)
    ids = RewordingCollator(tokenizer, causal=True, prompt=hf_factories.PROMPT)([example])[
        "input_ids"
    ]
    loss = compute_reference_loss(reference_model, tokenizer, [example])
    loss += 0.5 * reference_model(ids).aux_loss
    loss.backward()
    before = copy.deepcopy(model.state_dict())
    trainer = hf_factories.create_one_step_trainer(
        model, tokenizer, [example] * 4, tmp_path, gradient_accumulation_steps=2
    )
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
    gradient = {name: param.grad for name, param in reference_model.named_parameters()}
    assert_update_equals(gradient, before, model.state_dict())


def test_unsupported_settings_raise_user_error(texts, tmp_path):
    model, _ = hf_factories.create_model_and_tokenizer("t5", texts, tmp_path)
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, predict_with_generate=True
    )
    with pytest.raises(UserError, match="predict_with_generate is unsupported"):
        ConsistencyTrainer(model, arguments)
    arguments.predict_with_generate = False
    with pytest.raises(UserError, match="compute_loss_func"):
        ConsistencyTrainer(model, arguments, compute_loss_func=print)
    config = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    with pytest.raises(UserError, match="prompt and prefix tuning"):
        ConsistencyTrainer(peft.get_peft_model(model, config), arguments)


@pytest.mark.parametrize("template_start", ["", "{{ bos_token }}"])
def test_the_example_generates_after_one_bos(template_start, texts, tmp_path, monkeypatch):
    model, t5_tokenizer = hf_factories.create_model_and_tokenizer("llama", texts, tmp_path)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=t5_tokenizer.backend_tokenizer,
        bos_token="<extra_id_0>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=template_start + "{{ messages[1].content }}",
    )
    tokenizer.add_bos_token = True
    model.save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    files = [str(texts / "train.de"), str(texts / "train.en")]
    flags = [f"--model={tmp_path}/m", "--steps=1", "--audited=0", f"--out={tmp_path}/out"]
    monkeypatch.setattr(sys, "argv", ["example", *files, *flags])
    namespace = runpy.run_path(str(ROOT / "examples/llm_translator.py"))
    assert namespace["tokenizer"]("der Mann").input_ids[0] == tokenizer.bos_token_id
    generate = namespace["model"].generate = Mock(wraps=namespace["model"].generate)
    namespace["translate"](["der Mann"])
    assert (generate.call_args.kwargs["input_ids"] == tokenizer.bos_token_id).sum() == 1


@pytest.mark.slow
def test_example_trains_smollm2(texts, tmp_path, monkeypatch, hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    files = [str(texts / "train.de"), str(texts / "train.en")]
    flags = ["--model", name, "--steps=2", "--batch=1", "--audited=0", f"--out={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["example", *files, *flags])
    namespace = runpy.run_path(str(ROOT / "examples/llm_translator.py"))
    adapters = load_file(tmp_path / "adapter_model.safetensors")
    assert all(tensor.any() for key, tensor in adapters.items() if "lora_B" in key)
    (translation,) = namespace["translate"](["Danke."])
    assert translation.strip()
