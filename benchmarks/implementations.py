"""The implementations that each workload compares: a name, a worker script, and its settings."""

import os
from typing import NamedTuple


class Implementation(NamedTuple):
    name: str
    script: str
    settings: dict
    in_baseline_environment: bool = False


# The step that eager_caml.py implements.
PAPER_STEP = {
    "teacher": "base",
    "inner-steps": 4,
    "inner-share": 1,
    "kl-weight": 0.5,
    "sentence-weight": 0.5,
    "equivalent-weight": 0,
    "slip-rate": 0,
}


def _create_conmt_trainer(name, precision, stage, method=None, kernels="auto"):
    settings = {
        "precision": precision,
        "stage": stage,
        "method": method or {},
        "kernels": kernels,
        "checkout": None,
    }
    return Implementation(name, "conmt_train.py", settings)


def create_checkout_variants(implementations, directory):
    """Return a copy of each conmt implementation that runs the code in `directory`."""
    return [
        implementation._replace(
            name=f"{implementation.name} ({directory.name})",
            settings=implementation.settings | {"checkout": str(directory)},
        )
        for implementation in implementations
        if "checkout" in implementation.settings
    ]


def _create_eole(name, precision, autocast, compiled=False, loaders=0, cudnn_attention=False):
    settings = {
        "precision": precision,
        "autocast": autocast,
        "compiled": compiled,
        "loaders": loaders,
        "cudnn_attention": cudnn_attention,
    }
    return Implementation(f"Eole {name}", "eole_train.py", settings, True)


def _create_pytorch(
    name, script, compiled=False, graphed=False, cudnn_attention=True, precision="bf16"
):
    settings = {
        "precision": precision,
        "compiled": compiled,
        "graphed": graphed,
        "cudnn_attention": cudnn_attention,
    }
    return Implementation(f"PyTorch {name}", script, settings)


def _create_gpu_trainers(stage, label="", method=None):
    return [
        _create_conmt_trainer(f"conmt {kernels}{label}", "bf16", stage, method, kernels=kernels)
        for kernels in ("cuda", "triton")
    ]


def _create_pytorch_graphed(script):
    options = {"compiled": True, "graphed": True}
    return [
        _create_pytorch("graphed", script, graphed=True),
        _create_pytorch("compiled and graphed", script, **options),
        _create_pytorch(
            "compiled and graphed, cuDNN off", script, **options, cudnn_attention=False
        ),
    ]


def _create_translator(library, precision, sentence_count, label="", **settings):
    settings |= {"library": library.lower(), "precision": precision, "sentences": sentence_count}
    if library == "conmt":
        settings["checkout"] = None
    name = f"{library} {precision}{label}"
    return Implementation(
        name, "translation.py", settings, in_baseline_environment=library != "conmt"
    )


def _create_torch_translators(sentence_count):
    libraries = ("conmt", "Transformers")
    return [
        _create_translator(name, p, sentence_count) for name in libraries for p in ("fp32", "bf16")
    ]


def _create_ctranslate2_translators(sentence_count):
    """CTranslate2 has no bf16 on a CPU, and its fastest threading mode depends on the workload."""
    core_count = len(os.sched_getaffinity(0))
    return [
        _create_translator(
            "CTranslate2", precision, sentence_count, label, replicas=replicas, threads=threads
        )
        for precision in ("fp32", "int8")
        for label, replicas, threads in (
            (", threads", 1, core_count),
            (", replicas", core_count, 1),
        )
    ]


def _create_gpu_translators(sentence_count):
    conmt = [
        _create_translator("conmt", "bf16", sentence_count, kernels=kernels)._replace(
            name=f"conmt {kernels}"
        )
        for kernels in ("cuda", "triton")
    ]
    return [*conmt, _create_translator("Transformers", "bf16", sentence_count)]


def _create_with_environment(name, **variables):
    implementation = _create_conmt_trainer(name, "auto", "base")
    return implementation._replace(settings=implementation.settings | {"environment": variables})


def _create_decoder(name, lengths):
    settings = {"library": "conmt", "precision": "auto", "sentences": 1, "lengths": lengths}
    settings["kernels"] = "auto"
    return Implementation(name, "translation.py", settings)


_OPTIMIZER_TRAINERS = [
    _create_conmt_trainer(f"conmt, {name}", "auto", "base", {"optimizer": name})
    for name in ("adamw", "muon")
]

CPU_WORKLOADS = {
    "training": [
        _create_conmt_trainer("conmt bf16", "bf16", "base"),
        _create_conmt_trainer("conmt fp32", "fp32", "base"),
        _create_eole("fp32", "fp32", False),
        _create_eole("bf16 autocast", "bf16", True),
        _create_eole("bf16", "bf16", False),
        _create_eole("bf16 compiled", "bf16", False, compiled=True),
        _create_eole("fp32 compiled", "fp32", False, compiled=True),
        Implementation("Sockeye fp32", "sockeye_train.py", {}, True),
    ],
    "caml": [
        _create_conmt_trainer("conmt bf16", "bf16", "meta", PAPER_STEP),
        _create_pytorch("bf16", "eager_caml.py"),
        _create_pytorch("bf16 compiled", "eager_caml.py", compiled=True),
        _create_conmt_trainer("conmt fp32", "fp32", "meta", PAPER_STEP),
        _create_pytorch("fp32", "eager_caml.py", precision="fp32"),
        _create_pytorch("fp32 compiled", "eager_caml.py", compiled=True, precision="fp32"),
        _create_conmt_trainer("conmt bf16, default step", "bf16", "meta"),
        _create_conmt_trainer("conmt fp32, default step", "fp32", "meta"),
        _create_conmt_trainer(
            "conmt fp32, default step less its slips", "fp32", "meta", {"slip-rate": 0}
        ),
        _create_conmt_trainer("conmt bf16, plain step", "bf16", "base"),
        _create_conmt_trainer("conmt fp32, plain step", "fp32", "base"),
    ],
    "fine-tuning": [
        _create_conmt_trainer("conmt bf16", "bf16", "meta", {"slip-rate": 0}),
        _create_pytorch("bf16", "eager_fine_tuning.py"),
        _create_pytorch("bf16, compiled losses", "eager_fine_tuning.py", compiled=True),
        _create_conmt_trainer("conmt fp32", "fp32", "meta", {"slip-rate": 0}),
        _create_pytorch("fp32", "eager_fine_tuning.py", precision="fp32"),
        _create_pytorch(
            "fp32, compiled losses", "eager_fine_tuning.py", compiled=True, precision="fp32"
        ),
    ],
    "muon": _OPTIMIZER_TRAINERS,
    "threads": [
        _create_with_environment("conmt, default"),
        _create_with_environment("conmt, one thread", OMP_NUM_THREADS="1"),
        _create_with_environment("conmt, OpenMP's usual spinning", GOMP_SPINCOUNT="300000"),
    ],
    "batched": [*_create_torch_translators(128), *_create_ctranslate2_translators(128)],
    "single": [*_create_torch_translators(1), *_create_ctranslate2_translators(1)],
    "t5-batched": _create_torch_translators(32),
    "t5-single": _create_torch_translators(1),
    "mask-predict": [
        _create_decoder("beam 5", 0),
        *(_create_decoder(f"{n} lengths", n) for n in (5, 3, 2)),
    ],
}

GPU_WORKLOADS = {
    "muon": _OPTIMIZER_TRAINERS,
    "training": [
        *_create_gpu_trainers("base"),
        _create_pytorch("eager, no graphs", "eager_training.py"),
        _create_pytorch("compiled, no graphs", "eager_training.py", compiled=True),
        *_create_pytorch_graphed("eager_training.py"),
        # On a GPU, Eole's autocast is to fp16. Two loaders are its default.
        _create_eole("fp16 autocast", "fp16", autocast=True, loaders=2),
        _create_eole("fp16 autocast, compiled", "fp16", autocast=True, loaders=2, compiled=True),
        _create_eole("bf16", "bf16", autocast=False, loaders=2),
        _create_eole("bf16, compiled", "bf16", autocast=False, loaders=2, compiled=True),
        _create_eole("bf16, cuDNN on", "bf16", autocast=False, loaders=2, cudnn_attention=True),
    ],
    "caml": [
        *_create_gpu_trainers("meta", method=PAPER_STEP),
        *_create_pytorch_graphed("eager_caml.py"),
    ],
    "default-caml": [
        *_create_gpu_trainers("meta", label=", default step"),
        *_create_gpu_trainers("base", label=", plain step"),
    ],
    "batched": _create_gpu_translators(512),
    "single": _create_gpu_translators(1),
    "mask-predict": [_create_decoder("beam 5", 0), _create_decoder("5 lengths", 5)],
}

WORKLOADS = {"cpu": CPU_WORKLOADS, "cuda": GPU_WORKLOADS}
