#!/usr/bin/env bash
# Trains on two "hosts", network namespaces joined by a veth pair. It needs root and iproute2.
# The run must equal two ranks on one host, and killing one host must end the other.
set -euo pipefail
python=${PYTHON:-python3}
scratch=$(mktemp -d)
hosts=("conmt-$$-0" "conmt-$$-1")
trap 'for host in "${hosts[@]}"; do ip netns pids "$host" | xargs -r kill -9; ip netns del "$host"; done
  rm -rf "$scratch"' EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add veth0 netns "${hosts[0]}" type veth peer name veth0 netns "${hosts[1]}"
for index in 0 1; do
  ip -n "${hosts[index]}" address add "10.77.0.$((index + 1))/24" dev veth0
  ip -n "${hosts[index]}" link set veth0 up
  ip -n "${hosts[index]}" link set lo up
done

export OMP_NUM_THREADS=1
training=(-m conmt_fast.train --example --device cpu --width 32 --meta-steps 10)
train_on_host() { # index, run directory, steps
  GLOO_SOCKET_IFNAME=veth0 ip netns exec "${hosts[$1]}" "$python" -m torch.distributed.run \
    --nnodes 2 --node-rank "$1" --master-addr 10.77.0.1 --master-port 29500 \
    "${training[@]}" --out "$scratch/$2" --base-steps "$3" >"$scratch/log-$1" 2>&1
}

train_on_host 1 two 30 &
train_on_host 0 two 30 || { cat "$scratch/log-0"; exit 1; }
wait $!
"$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
  "${training[@]}" --out "$scratch/one" --base-steps 30 >/dev/null 2>&1
cmp "$scratch"/{one,two}/checkpoints/meta/last.safetensors
echo "two hosts equal two ranks on one host, bit for bit"

train_on_host 1 killed 100000 &
train_on_host 0 killed 100000 &
until [[ -s $scratch/killed/metrics.jsonl ]]; do kill -0 $!; sleep 0.2; done
ip netns pids "${hosts[1]}" | xargs kill -9
wait $! && exit 1
grep "^error: rank 0 stops" "$scratch/log-0"
