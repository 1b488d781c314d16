"""Factories for Transformers' `Trainer`. As a script, it runs one rank of a step under torchrun."""

import json
import sys
from pathlib import Path

import torch
import transformers

import pretrained_factories
from conmt_fast.hf import ConsistencyTrainer, RewordingCollator

PROMPT = "der {source} der"


def load_examples(texts):
    paths = (texts / name for name in ("train.de", "train.en", "train.equivalents.jsonl"))
    rows = zip(*(path.read_text().splitlines()[:8] for path in paths), strict=True)
    return [
        # The lengths differ, so that no two micro-batches or variants have the same token count.
        {"source": x, "target": y[: 9 + 7 * n], "equivalents": [json.loads(line)[0][: 8 + 9 * n]]}
        for n, (x, y, line) in enumerate(rows)
    ]


def create_model_and_tokenizer(family, texts, directory):
    is_causal = family in ("llama", "gemma2", "granite", "mixtral")
    model_directory = pretrained_factories.save(
        "t5" if is_causal else family, directory / "toy", texts
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    if not is_causal:
        if family == "nllb":
            tokenizer.src_lang, tokenizer.tgt_lang = "deu_Latn", "eng_Latn"
        config = transformers.AutoConfig.from_pretrained(model_directory)
        for name in config.to_dict():
            if "dropout" in name or "layerdrop" in name:
                setattr(config, name, 0.0)
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(
            model_directory, config=config
        ), tokenizer
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "initializer_range": 0.3}
    if family == "granite":
        sizes["logits_scaling"] = 2.0
    if family == "gemma2":
        sizes |= {"num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 2.0}
    if family == "mixtral":
        sizes |= {"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config), tokenizer


def create_one_step_trainer(model, tokenizer, dataset, directory, **arguments):
    """Return a trainer whose single update subtracts exactly the gradient."""
    arguments = {"per_device_train_batch_size": 2} | arguments
    causal = not model.config.is_encoder_decoder
    return ConsistencyTrainer(
        model=model,
        args=transformers.TrainingArguments(
            output_dir=directory / "out",
            max_steps=1,
            optim="sgd",
            learning_rate=1.0,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            label_smoothing_factor=0.1,
            save_strategy="no",
            use_cpu=True,
            **arguments,
        ),
        train_dataset=dataset,
        data_collator=RewordingCollator(tokenizer, causal=causal, prompt=PROMPT, slip_rate=0),
        kl_weight=0.7,
        equivalent_weight=0.5,
    )


if __name__ == "__main__":
    texts, directory = map(Path, sys.argv[1:])
    (architecture,) = transformers.AutoConfig.from_pretrained(directory / "before").architectures
    trainer = create_one_step_trainer(
        getattr(transformers, architecture).from_pretrained(directory / "before"),
        transformers.AutoTokenizer.from_pretrained(directory / "before"),
        load_examples(texts),
        directory,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=1,
        ddp_backend="gloo",
    )
    trainer.train()
    trainer.save_model(directory / "after")
    trainer.label_smoother = None  # so that the model computes `eval_loss` itself
    trainer.save_metrics("eval", trainer.evaluate(load_examples(texts)))
