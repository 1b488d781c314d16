"""Consistency-aware meta-learning for translation. The Python API is `conmt_fast.api`."""

__version__ = "0.1.0"
