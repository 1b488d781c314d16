"""Readers, tokenizers, memory-mapped corpora and their batches."""
