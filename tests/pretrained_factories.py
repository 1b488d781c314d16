"""Small random models of each Hugging Face family, with real tokenizers."""

import json
import shutil

import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

FAMILIES = ["mbart", "mbart50", "marian", "m2m100", "nllb", "t5", "t5-untied", "mt5"]
T5_VARIANTS = ("t5", "mt5", "byt5", "madlad")
MADLAD_TAGS = ["<2de>", "<2en>", "<2zh>", "<2zh_Hant>", "<2DE>", "<2translate>"]
LANGUAGES = {"mbart": "de_DE", "mbart50": "de_DE", "m2m100": "de", "nllb": "deu_Latn"}


def _train_sentencepiece(directory, texts, **options):
    sentencepiece.SentencePieceTrainer.train(
        input=",".join(str(texts / name) for name in ("train.de", "train.en")),
        model_prefix=directory / "pieces",
        vocab_size=150 + 256 * options.get("byte_fallback", False),
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return str(directory / "pieces.model")


def _write_vocab(directory, names):
    path = directory / "vocab.json"
    path.write_text(json.dumps({name: index for index, name in enumerate(names)}))
    return str(path)


def _create_tokenizer(family, directory, texts):
    directory.mkdir()
    if family == "byt5":
        return transformers.ByT5Tokenizer()
    if family == "madlad":  # <unk>, <s> and </s> are 0, 1 and 2
        options = {"byte_fallback": True, "user_defined_symbols": MADLAD_TAGS}
        shutil.copy(_train_sentencepiece(directory, texts, **options), directory / "spiece.model")
        return transformers.T5Tokenizer.from_pretrained(directory, pad_token="<s>", extra_ids=0)
    if family.startswith(T5_VARIANTS):
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        shutil.copy(_train_sentencepiece(directory, texts, **ids), directory / "spiece.model")
        return transformers.T5Tokenizer.from_pretrained(directory)
    model = _train_sentencepiece(
        directory, texts, model_type="bpe" if family == "nllb" else "unigram"
    )
    pieces = [
        line.split("\t")[0] for line in (directory / "pieces.vocab").read_text().splitlines()
    ][3:]
    if family.startswith(("marian", "bart")):
        tags = [">>deu<<", ">>enm<<", ">>eng<<", ">>est<<", ">>spa<<"] * (family == "marian-tags")
        vocabulary = _write_vocab(directory, ["</s>", "<unk>", *tags, *pieces, "<pad>"])
        return transformers.MarianTokenizer(model, model, vocabulary)
    if family == "m2m100":
        vocabulary = _write_vocab(directory, ["<s>", "<pad>", "</s>", "<unk>", *pieces])
        return transformers.M2M100Tokenizer(vocabulary, model)
    shutil.copy(model, directory / "sentencepiece.bpe.model")
    codes = {"extra_special_tokens": NLLB_CODES} if family == "nllb" else {}
    name = {"mbart": "MBart", "mbart50": "MBart50", "nllb": "Nllb"}[family]
    return getattr(transformers, f"{name}Tokenizer").from_pretrained(directory, **codes)


def _create_config(family, tokenizer):
    languages = getattr(tokenizer, "lang_code_to_id", {}).values()
    padding_rows = 0 if family.startswith("marian") else 8  # as in the published models
    common = {
        "vocab_size": max([len(tokenizer) - 1, *languages]) + 1 + padding_rows,
        "d_model": 32,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if family.startswith(T5_VARIANTS):
        sizes = {"d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
        tied = {"tie_word_embeddings": family == "t5", "decoder_start_token_id": 0}
        gated = {"feed_forward_proj": "gated-gelu"} if family != "t5" else {}
        config_class = transformers.MT5Config if family == "mt5" else transformers.T5Config
        return config_class(**sizes, **tied, **gated, **common)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48, "layerdrop": 0.0}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    name = "M2M100" if family in ("m2m100", "nllb") else "MBart"
    name = "Bart" if family == "bart" else name
    start = tokenizer.eos_token_id
    if family.startswith("marian"):
        name = "Marian"
        start = tokenizer.pad_token_id
    return getattr(transformers, f"{name}Config")(
        scale_embedding=True, init_std=0.2, decoder_start_token_id=start, **sizes, **common
    )


def _diversify_output(model):
    """A random model repeats one token. This makes its output follow source and position."""
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.detach().mul_(torch.randn_like(weight).sign())
        elif name.endswith(("q_proj.weight", ".q.weight")):
            weight.detach().mul_(4)
        elif name.endswith(("fc2.weight", "wo.weight", "out_proj.weight", ".o.weight")):
            weight.detach().mul_(0.3)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.mul_(0.1)


def save(family, directory, texts, lively=False):
    tokenizer = _create_tokenizer(family, directory.with_name(f"{directory.name}-pieces"), texts)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(_create_config(family, tokenizer))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    if family in ("mt5", "madlad"):  # as in the published models, whatever the config says
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    if lively:
        _diversify_output(model)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
