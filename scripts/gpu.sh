#!/usr/bin/env bash
set -uo pipefail
usage="Builds, checks, trains and benchmarks on this machine's GPU, offline.

Usage: scripts/gpu.sh [--out DIR] [--data DIR] [--without WORD]... [--prebuilt] [--rehearse]
                      [PART[+PART]...]

The parts, most valuable first. With none named, all run. The build and any one part are stopped
before 10 minutes have passed. Parts that are joined by + warm up together, if the GPU's memory
holds them all, and are then timed one at a time.
  check         every kernel against float64, and the GPU tests
  train         the example: on each back end, in a V100's profile, over NCCL, stopped and resumed
  plain         baseline training against PyTorch, at base
  ops           each op against its baselines and its lower bound
  search        beam 5 against Transformers, and Mask-Predict against beam 5, at base
  default-caml  the default CAML step against our baseline step, on two host cores
  muon          a Muon update beside an AdamW update, at base
  caml          the paper's CAML step against PyTorch
  eole          baseline training against Eole, at base
  big           the fraction of our step spent in matmuls, at big
  plain-tiny    as plain, at tiny
  eole-tiny     as eole, at tiny
  sanitize      compute-sanitizer's memcheck and racecheck

  --out         takes summary.txt, a log for each part, and benchmarks.jsonl; default: runs/gpu
  --data        the corpora of docs/development.md, for the benchmarks; default: \$CONMT_DATA
  --without     excludes the benchmark implementations whose name contains WORD
  --prebuilt    uses the extension as it is built
  --rehearse    small and on the CPU, with the extension as it is built

A failed step does not stop the others. What 'make wheels' put into .wheels/ is installed first."

parts=()
all_parts=(check train plain ops search default-caml muon caml eole big plain-tiny eole-tiny sanitize)
out=runs/gpu
data=${CONMT_DATA:-}
dry_run=false
prebuilt=false
exclusions=()
while (($#)); do
  case $1 in
    --out) out=${2:?needs a directory} && shift ;;
    --data) data=${2:?needs a directory} && shift ;;
    --without) exclusions+=(--without "${2:?needs a word}") && shift ;;
    --prebuilt) prebuilt=true ;;
    --rehearse) dry_run=true ;;
    -h | --help) echo "$usage" && exit ;;
    *)
      for name in ${1//+/ }; do
        [[ " ${all_parts[*]} " == *" $name "* ]] || { echo "$usage" >&2 && exit 2; }
      done
      parts+=("$1")
      ;;
  esac
  shift
done
((${#parts[@]})) || parts=("${all_parts[@]}")

out=$(realpath -m "$out")
[[ $data ]] && data=$(realpath -m "$data")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
lock=${TMPDIR:-/tmp}/conmt-benchmarks.lock # that of benchmarks/run.py
mkdir -p "$out"
: >"$out/summary.txt"
: >"$out/benchmarks.jsonl"
export PYTHONPATH=$PWD:$PWD/kernels:$scratch/packages PYTHONUNBUFFERED=1
export OMP_NUM_THREADS=1 # many processes share the cores
PATH=$(dirname "$(command -v "$python")"):$PATH

report_result() { # name, result
  printf '%-14s %-26s %s\n' "$part" "$1" "$2" | tee -a "$out/summary.txt"
}

# Each line reaches the part's log at once, so a step that times out keeps its output.
run_step() { # name, time limit, command
  local name=$1 limit=$2 start=$SECONDS result=ok
  shift 2
  timeout --kill-after 5 "$limit" "$@" 2>&1 </dev/null | sed -u "s/^/$name| /" >>"$out/$part.log"
  local status=${PIPESTATUS[0]}
  case $status in
    0) ;;
    124) result="FAILED (timeout)" ;;
    *) result="FAILED (status $status)" ;;
  esac
  report_result "$name" "$result, $((SECONDS - start)) s"
}

# For untimed steps. They share the GPU until the next `wait`.
run_concurrently() {
  run_step "$1" "$2" flock --shared "$lock" "${@:3}" &
  if $dry_run; then wait; fi
}

part_setup() {
  $dry_run && return
  run_concurrently machine 10 nvidia-smi
  if compgen -G '.wheels/*.whl' >/dev/null; then
    run_concurrently wheels 60 "$python" -m pip install --quiet --no-index --no-deps --no-compile \
      --target "$scratch/packages" .wheels/*.whl
  fi
  local capability
  capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -u | paste -sd';')
  $prebuilt || TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-$capability} \
    run_concurrently build 120 "$python" setup.py build_ext --inplace
  wait
}

part_check() {
  local targets=(cuda-gpu triton-gpu) tests="gpu0 or nvcc" workers=()
  if $dry_run; then
    targets=(cuda-emulated)
    tests="test_check_passes and baseline"
  elif "$python" -c "import xdist" 2>/dev/null; then
    workers=(--numprocesses 10 --dist worksteal)
  fi
  for target in "${targets[@]}"; do
    run_concurrently "$target" 300 "$python" -m conmt_kernels.check --only "$target"
  done
  # An interrupted pytest still reports the failures so far.
  run_concurrently tests 400 timeout --signal INT 380 "$python" -m pytest --verbose --tb short \
    "${workers[@]}" tests/unit/test_{graphs,search_on_gpus}.py tests/kernels -k "$tests"
  wait
}

part_train() {
  local train=("$python" scripts/train_check.py --device cuda --base-steps 600)
  local cuda=(--kernels cuda) triton=(--kernels triton)
  if $dry_run; then
    train=("$python" scripts/train_check.py --device cpu --least-bleu 0 --width 32 --log-every 2)
    train+=(--batch-tokens 128 --base-steps 20 --reverse-steps 2 --meta-steps 20 --pool-size 1)
    cuda=()
    triton=()
  fi
  run_concurrently cuda-resumed 400 "${train[@]}" "${cuda[@]}" --resume
  run_concurrently triton-resumed 400 "${train[@]}" "${triton[@]}" --resume
  run_concurrently v100-resumed 400 "${train[@]}" "${cuda[@]}" --resume --as-v100 --precision fp16
  run_concurrently one-rank 400 "${train[@]}" --one-rank --accumulate 2
  wait
}

part_ops() {
  local bench=("$python" -m conmt_kernels.bench --dtypes bf16)
  if $dry_run; then
    bench+=(--device cpu --shape 9 50 8 --model 9000 1 --peers eager foreach --seconds 0.01)
  else
    bench+=(--device cuda --shape 8192 32000 512)
  fi
  export TORCHINDUCTOR_CACHE_DIR=$scratch/inductor TRITON_CACHE_DIR=$scratch/triton
  # These only fill the compilers' caches. Their timings are ignored.
  for op in cross_entropy kl_loss linear_cross_entropy linear_kl_loss inner_update_; do
    run_concurrently "warm-$op" 150 "${bench[@]}" --seconds 0 --ops "$op"
  done
  wait
  # Autotuning on a shared GPU may have chosen slow configurations, so the baselines retune.
  find "$scratch" \( -name '*.best_config' -o -name '*.autotune.json' \) -delete
  flock --exclusive 9
  run_step row-losses 80 "${bench[@]}" --ops kl_loss cross_entropy
  run_step updates 50 "${bench[@]}" --ops inner_update_ FusedAdam FusedMuon
  run_step linear-losses 120 "${bench[@]}" --ops linear_kl_loss linear_cross_entropy
} 9>"$lock"

run_benchmark() { # flags of benchmarks/run.py
  if [[ ! -d $data/wmt ]]; then
    report_result run "FAILED (--data must hold wmt/)"
    return
  fi
  # The warmup timeout leaves time for the rounds of the other implementations.
  local flags=(--device cuda --corpus wmt --patience 310 "${exclusions[@]}" "$@")
  if $dry_run; then
    flags+=(--rehearse --arch tiny --batch-tokens 64 --vocabulary 1000 --rounds 1 --seconds 0.1)
    flags+=(--without compiled triton Transformers) # it is too slow in bf16 on most CPUs
  fi
  [[ -x build/peers/bin/python ]] || flags+=(--peer-python "$python")
  run_step run 540 bash -c 'exec "$@" >>"$0"' "$out/benchmarks.jsonl" \
    "${launcher[@]}" "$python" benchmarks/run.py "$data" "${flags[@]}"
}

# Eole and PyTorch run separately, since all their implementations exceed one GPU's memory.
part_plain() { run_benchmark --work training --arch base --without Eole; }
part_plain-tiny() { run_benchmark --work training --arch tiny --without Eole; }
part_eole() { run_benchmark --work training --arch base --without PyTorch triton; }
part_eole-tiny() { run_benchmark --work training --arch tiny --without PyTorch triton; }
part_search() {
  for work in batched single mask-predict; do run_benchmark --work $work --arch base & done
  wait
}
part_muon() { run_benchmark --work muon --arch base; }
part_caml() { run_benchmark --work caml --arch base; }
part_default-caml() {
  local launcher=(taskset --cpu-list 0,1)
  run_benchmark --work default-caml --arch base --without triton
}
part_big() { run_benchmark --work training --arch big --without Eole PyTorch triton; }

part_sanitize() {
  if $dry_run; then
    report_result all "skipped: it needs a GPU"
    return
  fi
  local sanitizer=(compute-sanitizer --error-exitcode 1)
  local check=("$python" -m conmt_kernels.check --only)
  # Without torch's allocator, an out-of-bounds access cannot hit an adjacent tensor undetected.
  for kernels in cuda triton; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_concurrently "memcheck-$kernels" 400 \
      "${sanitizer[@]}" --tool memcheck "${check[@]}" "$kernels-gpu"
  done
  # It reports hazards inside cuBLAS too. All our CUDA kernels are in the namespace conmt.
  run_concurrently racecheck 400 \
    "${sanitizer[@]}" --tool racecheck --kernel-name kns=conmt "${check[@]}" cuda-gpu
  wait
}

for group in setup "${parts[@]}"; do
  for part in ${group//+/ }; do
    : >"$out/$part.log"
    "part_$part" &
  done
  wait
done
if [[ -s $out/benchmarks.jsonl ]]; then
  "$python" benchmarks/report.py "$out/benchmarks.jsonl" | tee -a "$out/summary.txt"
fi
echo "results: $out"
! grep -q FAILED "$out/summary.txt"
