"""Times training, the CAML step and translation against baseline implementations, on Linux.

Each implementation is a process. After warmup they run in interleaved rounds, so that all see the
same machine load. `make peers` builds the baselines' environment. Results go to stdout as JSON
lines. If an implementation fails, the others continue, and the exit status is 1.

Several instances may run at once. They warm up concurrently, and then measure one at a time.
"""

import argparse
import fcntl
import json
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from corpora import CORPUS_FILES, prepare_corpus
from implementations import WORKLOADS, create_checkout_variants
from workers.process import Worker

from conmt_fast.models.config import ARCHITECTURES

DEFAULTS = {
    "cpu": {"batch_tokens": 2048, "vocabulary": 8000, "rounds": 3, "seconds": 2.0},
    "cuda": {"batch_tokens": 8192, "vocabulary": 32_000, "rounds": 3, "seconds": 1.0},
}
T5_WORKLOADS = ("fine-tuning", "t5-batched", "t5-single")
LOCK_PATH = Path(tempfile.gettempdir(), "conmt-benchmarks.lock")
GPU_WARMUP_STEPS = 200  # a dozen epochs of the WMT text, so that few batch shapes are new


def summarize_rounds(worker):
    if worker.failure:
        return {"failed": worker.failure}
    rounds = worker.rounds
    speeds = [r["tokens"] / r["seconds"] for r in rounds]
    result = {
        "tokens_per_second": round(statistics.median(speeds)),
        "turns": [round(speed) for speed in speeds],
        "tokens_per_step": round(
            sum(t["tokens"] for t in rounds) / sum(t["steps"] for t in rounds)
        ),
        "peak_mb": round(rounds[-1]["peak"] / 1e6),
    }
    last = rounds[-1]
    details = last.get("details", {})
    if seconds := details.pop("product_seconds_per_token", None):
        result["product_share"] = round(seconds * last["tokens"] / last["seconds"], 2)
    return result | details


def run_interleaved(implementations, job, args):
    with ExitStack() as stack:
        lock = stack.enter_context(LOCK_PATH.open("w"))
        fcntl.flock(lock, fcntl.LOCK_SH)
        workers = {}
        # Compilers take minutes on one core, so they run while the others warm up.
        for implementation in sorted(implementations, key=lambda c: not c.settings.get("compiled")):
            worker = Worker(implementation, job, args.baseline_python, stack)
            workers[implementation.name] = worker
            if job["device"] == "cpu" and not implementation.settings.get("compiled"):
                worker.wait_for_warmup(args.timeout)
        for worker in workers.values():
            worker.wait_for_warmup(args.timeout)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(args.busy):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        for number, implementation in product(range(1, args.rounds + 1), implementations):
            is_last = number == args.rounds
            workers[implementation.name].run_round(args.seconds, is_last, args.timeout)
    return {each.name: summarize_rounds(workers[each.name]) for each in implementations}


def iterate_cases(args):
    for workload in args.work:
        models = [args.t5] if workload in T5_WORKLOADS else args.arch
        yield from product([workload], models, args.corpus)


def get_model_settings(workload, arch):
    if workload in T5_WORKLOADS:
        return {"pretrained": arch}
    sizes = ("layers", "width", "heads", "feed_forward")  # `layers` per stack
    return dict(zip(sizes, ARCHITECTURES[arch][1:], strict=True)) | {"arch": arch}


def get_warmup_steps(workload, arch, device):
    if device == "cuda":
        return 20 if workload in ("batched", "single", "mask-predict") else GPU_WARMUP_STEPS
    if arch in ("base", "big") or workload in T5_WORKLOADS:
        return 1
    return 4 if workload == "training" else 2


def select_implementations(workload, args):
    implementations = WORKLOADS[args.device][workload]
    if args.also_checkout:
        variants = create_checkout_variants(implementations, args.also_checkout.resolve())
        implementations = implementations + variants
    return [c for c in implementations if not any(word in c.name for word in args.without)]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the corpus directory that docs/development.md describes")
    add("--device", choices=WORKLOADS, default="cpu")
    add("--rehearse", action="store_true", help="run the GPU workloads on the CPU, without graphs")
    add("--work", nargs="+", choices=WORKLOADS["cpu"] | WORKLOADS["cuda"], help="default: all")
    add("--arch", nargs="+", choices=["tiny", "base", "big"], default=["tiny", "base"])
    add("--t5", default="google-t5/t5-small", help="the pretrained model")
    add("--corpus", nargs="+", choices=CORPUS_FILES, default=list(CORPUS_FILES))
    add("--without", nargs="+", action="extend", default=[], metavar="WORD", help="of a name")
    add("--also-checkout", type=Path, metavar="DIR", help="also time its code; build it first")
    add("--batch-tokens", type=int, help="default: 2,048, or 8,192 on a GPU")
    add("--vocabulary", type=int, help="pieces, with 256 bytes; default: 8,000, or 32,000 on a GPU")
    add("--rounds", type=int, help="default: 3")
    add("--seconds", type=float, help="minimum per round; default: 2, or 1 on a GPU")
    add("--busy", type=int, default=0, help="number of background busy-loop processes")
    add("--patience", dest="timeout", type=float, default=3600, help="warmup timeout in seconds")
    add("--peer-python", dest="baseline_python", default="build/peers/bin/python")
    device = parser.parse_args().device
    parser.set_defaults(workload=list(WORKLOADS[device]), **DEFAULTS[device])
    args = parser.parse_args()
    if not set(args.work) <= set(WORKLOADS[device]):
        parser.error(f"with --device {device}, choose --work from {', '.join(WORKLOADS[device])}")
    return args


def main():
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped
    device = "cpu" if args.rehearse else args.device
    failed = False
    with tempfile.TemporaryDirectory() as directory:
        with LOCK_PATH.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            corpora = {
                name: prepare_corpus(args.data, name, Path(directory, name), args.vocabulary)
                for name in args.corpus
            }
        for workload, arch, corpus in iterate_cases(args):
            job = corpora[corpus] | get_model_settings(workload, arch)
            job |= {
                "device": device,
                "dropout": 0.1,
                "batch_tokens": args.batch_tokens,
                "warm_up_steps": get_warmup_steps(workload, arch, device),
            }
            results = run_interleaved(select_implementations(workload, args), job, args)
            failed |= any("failed" in result for result in results.values())
            case = {"work": workload, "arch": arch, "corpus": corpus}
            case |= {name: job[name] for name in ("device", "vocabulary", "batch_tokens")}
            print(json.dumps(case | {"contenders": results}), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
