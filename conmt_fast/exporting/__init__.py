"""Exports for Transformers and CTranslate2."""
