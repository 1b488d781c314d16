#!/usr/bin/env bash
# Runs the tests of the CUDA kernels on the host, and fails on a data race or on a read of
# uninitialized shared memory. Run it after each change in csrc/cuda. It needs GCC and Linux.
# Usage: scripts/race_check.sh [PYTEST_FLAG...]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH
CMAKE_ARGS="-DCONMT_CUDA=OFF -DCONMT_RACE_CHECKER=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1" \
  python setup.py --quiet build --build-base build/races --build-lib build/races/lib

export PYTHONPATH=$PWD/build/races/lib PYTHONSAFEPATH=1 OMP_NUM_THREADS=1
python -c 'from conmt_kernels import _native; assert "races" in _native.__file__'
python -m pytest -q -k "cuda-emulated and not 2_to_the_31" "$@" \
  tests/kernels/test_{gpu_builds,layers,losses,loss_edge_cases,loss_options,output_layer}.py \
  tests/kernels/test_{updates,half_precision_weights}.py
