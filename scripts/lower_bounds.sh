#!/usr/bin/env bash
# Builds and installs the git HEAD with exactly the lower bounds of pyproject.toml, Python's
# included. Then it trains, translates and runs the tests that depend most on other libraries.
# Usage: scripts/lower_bounds.sh [PYTEST_ARGUMENT...], where arguments replace that selection.
# It needs the dev extra's uv, which finds or downloads that Python unless OLDEST_PYTHON is its path.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$root" "$scratch/checkout"
cd "$scratch/checkout"
unset PYTHONPATH

# Turns each "name[extra]>=version" of stdin into a line name==version.
pin_lower_bounds() {
  grep -oE '"[A-Za-z][^" ]*>=[0-9.]+' | sed -E 's/"//; s/\[.*\]//; s/>=/==/'
}
grep '^requires =' pyproject.toml | pin_lower_bounds >../build-bounds.txt
grep -v '^requires =' pyproject.toml | pin_lower_bounds >../bounds.txt
python_version=$(sed -nE 's/^requires-python = ">=(.*)"/\1/p' pyproject.toml)

uv venv --quiet --no-project --python "${OLDEST_PYTHON:-$python_version}" ../environment
uv pip install --quiet --python ../environment '.[dev]' \
  --constraints ../bounds.txt --build-constraints ../build-bounds.txt
../environment/bin/python --version | grep "Python $python_version\."
xargs <../bounds.txt

scripts/check_installation.sh ../environment
# Triton 3.6 compiles the kernels, but its interpreter cannot run a loop on current numpy.
(($#)) || set -- \
  tests/kernels/test_{gpu_builds,torch_integration,unusual_tensors,updates}.py \
  tests/unit/test_{readers,metrics,sentences,tokenizers}.py \
  tests/system/test_{export,hf_trainer,pretrained,pretrained_inference}.py \
  -k 'not interpreted and not nvcc and not volta and not smollm2'
OMP_NUM_THREADS=1 ../environment/bin/pytest -q "$@"
