"""The extension points. Each entry is `module:attribute`, so that `--help` imports none of them."""

METHODS = {
    "caml": "conmt_fast.training.methods:CAML",
    "nll": "conmt_fast.training.methods:NLL",
    "rdrop": "conmt_fast.training.methods:RDROP",
    "simcut": "conmt_fast.training.methods:SIMCUT",
    "augment": "conmt_fast.training.methods:AUGMENT",
    "maml": "conmt_fast.training.methods:MAML",
    "mtl": "conmt_fast.training.methods:MTL",
    "self-distil": "conmt_fast.training.methods:SELF_DISTIL",
}
OPTIMIZERS = {
    "adamw": "conmt_fast.training.optimizers:AdamW",
    "muon": "conmt_fast.training.optimizers:Muon",
    "relative-adam": "conmt_fast.training.optimizers:RelativeAdam",
}
DECODERS = {
    "autoregressive": "conmt_fast.models.builtin:Transformer",
    "mask-predict": "conmt_fast.models.mask_predict:MaskPredict",
}
PRETRAINED_MODEL = "conmt_fast.models.pretrained:PretrainedModel"
# By the `model_type` of Transformers. NLLB is an m2m_100.
FAMILIES = {
    "mbart": "conmt_fast.models.families:MBART",
    "marian": "conmt_fast.models.families:MARIAN",
    "m2m_100": "conmt_fast.models.families:M2M_100",
    "t5": "conmt_fast.models.families:T5",
    "mt5": "conmt_fast.models.families:MT5",
}
# Functions from a resolved config to its stages, or to None. The first that applies is used.
PLANS = [
    "conmt_fast.pipeline.plan:plan_self_distillation",
    "conmt_fast.pipeline.plan:plan_two_stages",
]
