#!/usr/bin/env bash
# Compiles the CUDA kernels for the V100, T4, A100 and H100 with no GPU, and prints each kernel's
# registers. A spill is a failure. Usage: scripts/compile_cuda.sh [ARCHITECTURE ...]
# nvcc 13 cannot compile for the V100: set NVCC to a CUDA 12 compiler, or let micromamba fetch 12.9.
set -euo pipefail
cd "$(dirname "$0")/.."
nvcc=${NVCC:-build/cuda-12.9/bin/nvcc}
if [[ -z ${NVCC:-} && ! -x $nvcc ]]; then
  micromamba create --yes --quiet --prefix "$PWD/build/cuda-12.9" --channel conda-forge \
    cuda-nvcc-impl=12.9 cuda-cudart-dev=12.9
fi

compile() {
  "$nvcc" -std=c++17 -O3 -arch="$1" -Wno-deprecated-gpu-targets -Xptxas -v \
    -cubin csrc/cuda/kernels.cu -o /dev/null 2>&1 | c++filt | awk -v architecture="$1" '
    /error|warning/ { print }
    /Compiling entry/ {
      gsub(/conmt::|\(anonymous namespace\)::/, "")
      match($0, /[a-z_]+_kernel[^(]*/)
      name = substr($0, RSTART, RLENGTH)
    }
    /bytes stack frame/ { spills = $5 + $9; total += spills }
    /Used [0-9]+ registers/ { printf "%s %-66s %3d registers %3d B spilled\n", architecture, name, $5, spills }
    END { exit total > 0 }'
}

(($#)) || set -- sm_70 sm_75 sm_80 sm_90
status=0
for architecture; do
  compile "$architecture" || status=1
done
exit $status
