#!/usr/bin/env bash
# Installs the git HEAD as a wheel, as an sdist and from a git URL, in turn, into a new environment
# outside the checkout, and trains and translates with each. Usage: scripts/package_check.sh [SOURCE...]
# TORCH picks the release, as in TORCH=torch==2.15.0. The git build is made as if nvcc were absent.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
"$python" -m venv "$scratch/builder"
"$python" -m venv "$scratch/environment"
cd "$scratch"

git clone --quiet "$root" checkout
builder/bin/pip install --quiet build
sources=("$@")
[[ ${#sources[@]} -gt 0 ]] || sources=(wheel sdist git)
# Without --wheel, the wheel is built from the sdist, which proves that complete.
[[ " ${sources[*]} " == *" wheel "* ]] || only=--sdist
builder/bin/python -m build ${only:-} --outdir dist checkout >build.log 2>&1 || { cat build.log; exit 1; }

install=(environment/bin/pip install --quiet --no-compile "${TORCH:-torch}")
for source in "${sources[@]}"; do
  case $source in
    wheel) "${install[@]}" dist/*.whl ;;
    sdist) "${install[@]}" dist/*.tar.gz ;;
    git) CMAKE_ARGS=-DCMAKE_CUDA_COMPILER=NOTFOUND "${install[@]}" "git+file://$scratch/checkout" ;;
  esac
  checkout/scripts/check_installation.sh environment | sed "s/^/$source: /"
  environment/bin/pip uninstall --quiet --yes conmt-fast  # the dependencies serve the next source
done
