#!/usr/bin/env bash
# Runs the C++, and the CUDA kernels on the host, under AddressSanitizer and UBSan. Needs GCC.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH
flags="-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
CMAKE_ARGS="-DCONMT_CUDA=OFF -DCMAKE_CXX_FLAGS_RELEASE='-O1 $flags'" \
  python setup.py --quiet build --build-base build/sanitize --build-lib build/sanitize/lib

# libstdc++ must load early too, or ASan cannot intercept exceptions. Python frees little at exit.
export LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$PWD/build/sanitize/lib
python -c 'from conmt_kernels import _native; assert "sanitize" in _native.__file__'
python -m pytest -q --capture=sys -k "not (triton or (reference and not falls_back) or 2_to_the_31 or default_chunk_size)" "$@" \
  tests/kernels/test_{losses,loss_edge_cases,updates,layers}.py tests/unit/test_{round_trip,decoding}.py
