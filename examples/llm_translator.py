"""Fine-tunes a small LLM to translate consistently, with LoRA, in Transformers' `Trainer`."""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from conmt_fast import api
from conmt_fast.hf import ConsistencyTrainer, RewordingCollator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", type=Path, help="German sentences, one on each line")
parser.add_argument("target", type=Path, help="their English translations")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--audited", type=int, default=50, help="pairs held out for the audit")
args = parser.parse_args()

sources = args.source.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
targets = args.target.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
pairs = [{"source": x, "target": y} for x, y in zip(sources, targets, strict=True)]

tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
chat = [
    {"role": "system", "content": "Translate into English."},
    {"role": "user", "content": "{source}"},
]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
collator = RewordingCollator(tokenizer, causal=True, prompt=prompt)

trainer = ConsistencyTrainer(
    model=model,
    args=TrainingArguments(
        output_dir=args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=1e-3,
    ),
    train_dataset=pairs[args.audited :],
    data_collator=collator,
)
trainer.train()
trainer.save_model()


def translate(sentences):
    translations = []
    for start in range(0, len(sentences), 32):
        prompts = [prompt.replace("{source}", text) for text in sentences[start : start + 32]]
        inputs = tokenizer(
            prompts,
            add_special_tokens=collator.add_special_tokens,
            padding=True,
            return_tensors="pt",
        ).to(model.device)
        length = inputs["input_ids"].shape[1]
        output = model.eval().generate(**inputs, max_new_tokens=length, do_sample=False)
        translations += tokenizer.batch_decode(output[:, length:], skip_special_tokens=True)
    return translations


if args.audited:
    rows = api.audit(translate, [sources[: args.audited]], [targets[: args.audited]])
    print(f"BLEU is {rows['clean']['bleu']:.1f}.")
    print(f"A perturbation changes {rows['all slips']['changed']:.0f}% of the translations.")
