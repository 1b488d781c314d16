#!/usr/bin/env bash
# Trains the example and translates with the conmt-fast of a virtual environment, on its compiled
# kernels. Usage: scripts/check_installation.sh ENVIRONMENT
set -euo pipefail
environment=$(cd "$1" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

ls "$environment"/lib/python*/site-packages/conmt_{fast,kernels}/py.typed >/dev/null
"$environment/bin/conmt" train --example --base-steps 150 --reverse-steps 10 --meta-steps 5 \
  --out run >train.log 2>&1 || { cat train.log; exit 1; }
grep -E "(cpu|cuda) kernels" train.log
"$environment/bin/conmt" translate run <run/example/valid.de >translations.en
bleu=$("$environment/bin/sacrebleu" run/example/valid.en --input translations.en --score-only)
echo "BLEU $bleu"
((${bleu%.*} >= 50)) || { echo "expected a BLEU of at least 50" >&2; exit 1; }
