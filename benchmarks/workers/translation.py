"""Beam 5 on a post-norm model with random weights, or on a pretrained one.

Every output has `job.output_tokens` tokens.
"""

import itertools
import multiprocessing
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from timing import RoundTimer

BEAM_SIZE, EOS_ID = 5, 0


def create_random_translator(hardware, length_class_count):
    from conmt_fast.config.options import SearchOptions, TrainConfig
    from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
    from conmt_fast.inference.translator import Translator
    from conmt_fast.models.builtin import Transformer
    from conmt_fast.models.config import ModelConfig
    from conmt_fast.models.mask_predict import MaskPredict
    from conmt_fast.models.weights import freeze_model

    config = ModelConfig.from_options(TrainConfig(arch=job.arch, norm="post"), job.vocabulary)
    config = replace(config, length_class_count=length_class_count)
    model = MaskPredict(config) if length_class_count else Transformer(config)
    return Translator(
        freeze_model(model, hardware),
        SentencePieceTokenizer.load(f"{job.data}/vocab.model"),
        SearchOptions(),
        TrainConfig().max_length,
        cuda_graphs=hardware.cuda_graphs,
    )


def load_conmt():
    from conmt_fast.config.devices import use_hardware
    from conmt_fast.config.options import DeviceOptions, PretrainedOptions, SearchOptions
    from conmt_fast.data.corpus import PackedSequences
    from conmt_fast.pipeline.context import open_model

    kernels = job.kernels if job.device == "cuda" else "auto"
    options = DeviceOptions(device=job.device, precision=job.precision, kernels=kernels)
    hardware = exit_stack.enter_context(use_hardware(options))
    # Mask-Predict's length candidates are centered on `job.output_tokens`.
    lengths = getattr(job, "lengths", 0)
    min_length = job.output_tokens - 1 - lengths // 2
    if hasattr(job, "pretrained"):
        pretrained = PretrainedOptions(source_prefix="")
        translator = open_model(job.pretrained, hardware, SearchOptions(), pretrained)
    else:
        translator = create_random_translator(hardware, lengths and min_length + lengths)
    translator.search = translator.search._replace(min_length=min_length)
    translator.get_max_lengths = lambda lengths: 0 * lengths + job.output_tokens
    return lambda batch: [
        len(ids) + 1 for ids in translator.translate_ids(PackedSequences.from_lists(batch))
    ]


def create_marian():
    from transformers import MarianConfig, MarianMTModel

    sizes = {"layers": job.layers, "attention_heads": job.heads, "ffn_dim": job.feed_forward}
    config = MarianConfig(
        vocab_size=job.vocabulary + 1,
        d_model=job.width,
        activation_function="relu",
        scale_embedding=True,
        pad_token_id=job.vocabulary,
        decoder_start_token_id=job.vocabulary,
        eos_token_id=EOS_ID,
        forced_eos_token_id=None,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )
    return MarianMTModel(config).eval()


def load_transformers():
    import torch
    from transformers import AutoModelForSeq2SeqLM

    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would replan for each token
    name = getattr(job, "pretrained", None)
    model = AutoModelForSeq2SeqLM.from_pretrained(name) if name else create_marian()
    model.to(job.device, torch.bfloat16 if job.precision == "bf16" else torch.float32)
    pad_id = model.config.pad_token_id
    batch_size = 512 if job.device == "cuda" else 64
    lengths = {"min_new_tokens": job.output_tokens, "max_new_tokens": job.output_tokens}

    @torch.inference_mode()
    def generate(chunk):
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, chunk)), True, pad_id)
        ids = ids.to(job.device)
        out = model.generate(ids, attention_mask=ids != pad_id, num_beams=BEAM_SIZE, **lengths)
        return [out.shape[1] - 1] * len(out)

    def translate(batch):
        batch = sorted(batch, key=len)
        return [
            n
            for start in range(0, len(batch), batch_size)
            for n in generate(batch[start : start + batch_size])
        ]

    return translate


def convert_to_ctranslate2(pieces):
    from ctranslate2.converters.transformers import MarianMTLoader

    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = SimpleNamespace(get_vocab=lambda: ids, eos_token=pieces[0], unk_token=pieces[1])
    spec = MarianMTLoader()(create_marian(), tokenizer)
    spec.validate()
    spec.optimize()
    spec.save(job.scratch)


def load_ctranslate2():
    pieces = [*Path(job.data, "pieces").read_text().split("\n")[:-1], "<pad>"]
    converter = multiprocessing.get_context("fork").Process(
        target=convert_to_ctranslate2, args=[pieces]
    )
    converter.start()
    converter.join()
    # torch's threads would slow CTranslate2's.
    sys.modules["torch"] = sys.modules["transformers"] = None
    from ctranslate2 import Translator

    threads = {"inter_threads": job.replicas, "intra_threads": job.threads}
    translator = Translator(
        job.scratch, compute_type={"fp32": "float32", "int8": "int8"}[job.precision], **threads
    )
    lengths = {"min_decoding_length": job.output_tokens, "max_decoding_length": job.output_tokens}

    def translate(batch):
        sources = [[pieces[index] for index in sentence] for sentence in batch]
        results = translator.translate_batch(
            sources, max_batch_size=64, beam_size=BEAM_SIZE, **lengths
        )
        return [len(result.hypotheses[0]) for result in results]

    return translate


def read_source_ids():
    if hasattr(job, "pretrained"):
        from transformers import AutoTokenizer

        lines = Path(job.data, "train.source").read_text().splitlines()[:5000]
        return AutoTokenizer.from_pretrained(job.pretrained)(lines)["input_ids"]
    lines = Path(job.data, "train.source.ids").read_text().splitlines()
    return [[*map(int, line.split()), EOS_ID] for line in lines]


exit_stack = ExitStack()
timer = RoundTimer()
job = timer.job
loaders = {"conmt": load_conmt, "transformers": load_transformers, "ctranslate2": load_ctranslate2}
translate = loaders[job.library]()
sentences = itertools.cycle(read_source_ids())
while True:
    counts = translate(list(itertools.islice(sentences, job.sentences)))
    tolerance = getattr(job, "lengths", 0) // 2
    assert all(abs(count - job.output_tokens) <= tolerance for count in counts), counts
    timer.record_step(job.output_tokens * len(counts))
