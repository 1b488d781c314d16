"""Counts a search's graph captures and its address space, with no GPU: `search_costs.py DATA`."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from corpora import prepare_corpus

from conmt_fast.config.options import SearchOptions, TrainConfig
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.inference import translator as translator_module
from conmt_fast.models.builtin import Transformer
from conmt_fast.models.config import ModelConfig
from conmt_fast.models.transformer import EncoderOutput
from conmt_fast.runtime.cuda_graphs import Graph, GraphCache

T5 = "google-t5/t5-small"
TRANSLATE_AND_PRINT_STATUS = """
import sys
from conmt_fast import translate
translate.main(sys.argv[1:])
print(open("/proc/self/status").read())
"""


class ScriptedModel(Transformer):
    """Has the memory requirements of `base` in bf16, and ends each sentence at a given length."""

    def encode(self, source, noise_std=0.0):
        """Return each sentence's first id, which holds its output length, as its tokens' state."""
        varlen = source.varlen
        starts = varlen.cu_seqlens[varlen.sequence_ids]
        lengths = source.ids[starts.clamp(max=len(source.ids) - 1)]
        return EncoderOutput(lengths[:, None].float(), varlen)

    def compute_token_bytes(self):
        return 6 * 1024 * 2

    def project_key_values(self, states):
        return [states]

    def compute_next_logits(self, ids, state):
        sentences = state.hypotheses.sequence_ids
        lengths = state.cross_attention_kv[0][state.sources.cu_seqlens[sentences], 0]
        logits = torch.full((len(ids), self.config.padded_vocab_size), -50.0)
        logits[:, 2:12] = 0
        logits[:, 0] = torch.where(state.cache_index.positions + 1 >= lengths, 50.0, -50.0)
        return logits


def count_captures(data, tokenizer, source_file, target_file):
    """Run a GPU's batching and search. Each translation is 2 tokens longer than its reference."""
    source_ids, target_ids = (
        tokenizer.encode((data / name).read_text().splitlines())
        for name in (source_file, target_file)
    )
    sources = PackedSequences.from_lists(source_ids)
    sources.ids[sources.offsets[:-1]] = [len(ids) + 2 for ids in target_ids]
    counts = Counter()

    def capture(step):
        counts["captures"] += 1
        return Graph(None, lambda: (counts.update(["replays"]), step()))

    model = ScriptedModel(ModelConfig.from_options(TrainConfig(arch="tiny"), 64))
    small_tokenizer = SentencePieceTokenizer.train(["a b c"], 16)
    small_tokenizer.byte_ids = frozenset()
    translator = translator_module.Translator(model, small_tokenizer, SearchOptions(), 256)
    translator.search.workspace.graphs = GraphCache(lambda: capture)
    lengths = [len(ids) for ids in translator.translate_ids(sources)]
    assert np.corrcoef(lengths, [len(ids) for ids in target_ids])[0, 1] > 0.99
    return dict(counts)


def measure_address_space(lines):
    """Return the peak virtual memory of translating the lines with T5, in GB."""
    command = [sys.executable, "-c", TRANSLATE_AND_PRINT_STATUS, T5, "--device", "cpu"]
    command += ["--source-lang", "en", "--target-lang", "de"]
    text = "\n".join(lines)
    output = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"VmPeak:\s+(\d+)", output)[0]) * 1024 / 1e9


def main():
    data = Path(sys.argv[1])
    translator_module._CPU_BATCH_TOKENS = translator_module._GPU_BATCH_TOKENS
    with tempfile.TemporaryDirectory() as directory:
        prepare_corpus(data, "wmt", Path(directory, "wmt"), 16_000)
        tokenizer = SentencePieceTokenizer.load(Path(directory, "wmt", "vocab.model"))
    for prefix in ("wmt/newstest2014.en-de", "tatoeba-de-en/test"):
        print(prefix, count_captures(data, tokenizer, f"{prefix}.de", f"{prefix}.en"))

    short_lines = (data / "tatoeba-de-en/test.en").read_text().splitlines()[:100]
    long_line = " and ".join(["the old man sees a dog"] * 27)  # 250 tokens, and one sentence
    baseline = measure_address_space(short_lines)
    increase = measure_address_space([*short_lines, long_line]) - baseline
    print(f"{T5}: {baseline:.2f} GB of address space; one long line adds {increase:.2f} GB")


if __name__ == "__main__":
    main()
