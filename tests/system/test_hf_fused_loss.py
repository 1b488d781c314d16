"""`read_output_layer` and `fuse_loss` against the logits, losses and gradients of tiny models."""

import copy
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from conmt_fast.runtime.errors import UserError
from conmt_kernels import linear_cross_entropy
from reference import compute_relative_error

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from conmt_fast.hf import fuse_loss, read_output_layer  # noqa: E402

VOCAB_SIZE = 50
CAUSAL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
CAUSAL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0, "init_std": 0.5}
BART |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
CONFIGS = {
    "llama": CAUSAL,
    "gemma2": CAUSAL | {"final_logit_softcapping": 3.0},
    "cohere": CAUSAL | {"logit_scale": 0.0625},
    "granite": CAUSAL | {"logits_scaling": 6.0},
    "mixtral": CAUSAL | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "t5": {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "dropout_rate": 0.0},
    "bart": BART,
}


def create_model(family, model_class=None):
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, decoder_start_token_id=0, **token_ids, **CONFIGS[family]
    )
    if model_class is None:
        is_seq2seq = config.is_encoder_decoder
        model_class = "AutoModelForSeq2SeqLM" if is_seq2seq else "AutoModelForCausalLM"
    model = getattr(transformers, model_class).from_config(config)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model


def create_batch():
    input_ids, labels = torch.randint(3, VOCAB_SIZE, (2, 2, 7))
    labels[0, 4:] = -100
    return {"input_ids": input_ids, "labels": labels}


def compute_loss_and_grads(model, **batch):
    loss = model(**batch).loss
    params = [param for param in model.parameters() if param.requires_grad]
    grads = torch.autograd.grad(loss, params, materialize_grads=True)
    return loss, torch.cat([grad.flatten() for grad in grads])


def assert_same_loss_and_grads(model, expected_model, **batch):
    results = (compute_loss_and_grads(m, **batch) for m in (model, expected_model))
    for actual, expected in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    "family, logit_scale, softcap, is_tied",
    [
        ("llama", 1, None, False),
        ("gemma2", 1, 3.0, True),
        ("cohere", 0.0625, None, True),
        ("granite", 1 / 6, None, False),
        ("t5", 16**-0.5, None, True),
        ("bart", 1, None, True),
    ],
)
def test_the_layer_gives_the_loss_from_the_last_hidden_state(family, logit_scale, softcap, is_tied):
    model, batch = create_model(family), create_batch()
    random_state = torch.get_rng_state()
    layer = read_output_layer(model)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    assert layer.logit_scale == pytest.approx(logit_scale, rel=1e-6)
    assert (layer.softcap, layer.is_tied) == (softcap, is_tied)

    output, labels = model(**batch, output_hidden_states=True), batch["labels"]
    if model.config.is_encoder_decoder:
        hidden = output.decoder_hidden_states[-1]
    else:
        hidden, labels = output.hidden_states[-1][:, :-1], labels[:, 1:]
    loss = linear_cross_entropy(hidden, layer.weight, labels, **layer.options)
    assert loss.item() == pytest.approx(output.loss.item(), rel=1e-5)
    assert read_output_layer(model.bfloat16()).logit_scale == pytest.approx(logit_scale, rel=1e-3)


@pytest.mark.parametrize(
    "family, model_class", [*((name, None) for name in CONFIGS), ("bart", "AutoModelForCausalLM")]
)
def test_a_fused_model_gives_its_own_loss_and_gradients(family, model_class):
    expected_model, batch = create_model(family, model_class), create_batch()
    model = fuse_loss(copy.deepcopy(expected_model))
    assert model(**batch).logits is None
    assert_same_loss_and_grads(model, expected_model, **batch)
    assert_same_loss_and_grads(model, expected_model, **batch, num_items_in_batch=torch.tensor(31))


def test_a_fused_model_still_evaluates_generates_and_copies():
    expected_model, batch = create_model("gemma2").eval(), create_batch()
    model = fuse_loss(copy.deepcopy(expected_model))
    assert inspect.signature(model.forward) == inspect.signature(expected_model.forward)
    with torch.no_grad():
        assert torch.equal(model(**batch).logits, expected_model(**batch).logits)
    outputs = (m.generate(batch["input_ids"], max_new_tokens=3) for m in (model, expected_model))
    assert torch.equal(*outputs)
    loss, *_ = model(batch["input_ids"], labels=batch["labels"], return_dict=False)
    assert loss.item() == pytest.approx(expected_model(**batch).loss.item(), rel=1e-5)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_loss_and_grads(clone, expected_model, **batch, shift_labels=batch["labels"])


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_a_fused_model_with_lora(is_fused_first):
    def add_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)

    base, batch = create_model("gemma2"), create_batch()
    expected_model = add_lora(copy.deepcopy(base))
    model = add_lora(fuse_loss(base)) if is_fused_first else fuse_loss(add_lora(base))
    assert model(**batch).logits is None
    assert_same_loss_and_grads(model, expected_model, **batch)


def test_a_fused_model_takes_the_same_step_in_trainer(tmp_path):
    models = [create_model("cohere")]
    models.append(fuse_loss(copy.deepcopy(models[0])))
    dataset = [{key: rows[0] for key, rows in create_batch().items()} for _ in range(4)]
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1}
    arguments |= {"optim": "sgd", "learning_rate": 1.0, "save_strategy": "no", "use_cpu": True}
    for model in models:
        args = transformers.TrainingArguments(tmp_path, **arguments)
        transformers.Trainer(model, args, train_dataset=dataset).train()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def change_output(model, name, transform):
    forward = model.forward

    def run_forward(**inputs):
        output = forward(**inputs)
        if name in output:
            output[name] = transform(output[name])
        return output

    model.forward = run_forward
    return model


@pytest.mark.parametrize("function", [read_output_layer, fuse_loss])
@pytest.mark.parametrize("transform", [lambda x: x.clamp(-20, 20), lambda x: x + 1, torch.neg])
def test_other_changes_to_the_logits_raise(function, transform):
    with pytest.raises(UserError, match="not those of a linear layer with a scale and a tanh cap"):
        function(change_output(create_model("llama"), "logits", transform))


def test_another_loss_raises():
    with pytest.raises(UserError, match="its loss is not the cross-entropy"):
        fuse_loss(change_output(create_model("llama"), "loss", lambda loss: 1.01 * loss))


def test_a_layer_between_the_last_hidden_state_and_the_head_raises():
    config = transformers.BertConfig(vocab_size=VOCAB_SIZE, is_decoder=True, **CAUSAL)
    with pytest.raises(UserError, match="no multiple of its last hidden state"):
        read_output_layer(transformers.BertLMHeadModel(config))


@pytest.mark.slow
def test_the_distillation_example_equals_eager_pytorch_in_less_memory(texts, hub_model):
    script = Path(__file__).parents[2] / "examples/distill_llm.py"
    teacher = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    command = [sys.executable, script, texts / "train.en", "--teacher", teacher, "--steps=2"]
    outputs = (
        subprocess.check_output([*command, "--batch=4", *flags], text=True)
        for flags in ([], ["--eager"])
    )
    fused, eager = ([float(x) for x in re.findall(r"\d+\.\d+", output)] for output in outputs)
    assert fused[:2] == pytest.approx(eager[:2], rel=1e-4)
    assert fused[2] < eager[2]
