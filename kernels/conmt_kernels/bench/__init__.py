"""Microbenchmarks of the ops against baselines: `python -m conmt_kernels.bench`."""
