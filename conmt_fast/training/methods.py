"""The training methods. Equation numbers are those of Weng et al. (2023)."""

from collections.abc import Callable
from functools import cache, partial
from pkgutil import resolve_name
from typing import NamedTuple

from conmt_fast.config import registry
from conmt_fast.config.defaults import MethodDefaults
from conmt_fast.config.options import MethodOptions
from conmt_fast.config.resolved import MethodConfig
from conmt_fast.data.tokens import PackedTokens
from conmt_fast.training.batch import Batch, BatchRequirements
from conmt_fast.training.losses import (
    LossWeights,
    compute_distillation_loss,
    compute_logits,
    compute_mutual_losses,
    compute_nll_loss,
    compute_paraphrase_losses,
    compute_rdrop_loss,
)
from conmt_fast.training.meta_optimizer import Backward, MetaOptimizer
from conmt_kernels.losses.call import LogitsInput

Teacher = Callable[[PackedTokens, PackedTokens], LogitsInput]  # from x and y


class Method(NamedTuple):
    # Adds a micro-batch's gradient to the update's. A GPU replays it as a graph, so it may read no
    # tensor's values.
    backward: Callable[[MetaOptimizer, Batch, MethodConfig], None]
    get_requirements: Callable[[MethodOptions], BatchRequirements] = lambda _: BatchRequirements()
    defaults: MethodDefaults = MethodDefaults()


def get_method(name: str) -> Method:
    return resolve_name(registry.METHODS[name])


def get_loss_weights(config: MethodConfig) -> LossWeights:
    return LossWeights(
        config.kl_weight, config.sentence_weight, config.equivalent_weight, config.label_smoothing
    )


def backward_nll(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """Plain training: L_N(x, y; θ)."""
    optimizer.backward(partial(compute_nll_loss, batch.x, batch, config.label_smoothing))


def backward_rdrop(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """R-Drop (Liang et al. 2021): L_N on two dropout passes, and their symmetric KL."""
    optimizer.backward(partial(compute_rdrop_loss, batch, get_loss_weights(config)))


def backward_simcut(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """SimCut (Gao et al. 2022): L_N, and its KL to a pass with some tokens zeroed."""
    weights = get_loss_weights(config)._replace(reconstruction=0.0, nll=0.0)
    optimizer.backward(partial(compute_mutual_losses, batch, weights, optimizer.student))


def backward_augment(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """Data augmentation: the mean of L_N(x, y; θ) and L_N(xᵢ, y; θ)."""
    for x in (batch.x, batch.other_x):
        optimizer.backward(partial(compute_nll_loss, x, batch, config.label_smoothing, weight=0.5))


def backward_maml(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """MAML (Eq. 3 to 5): inner steps on L_N(xᵢ, y; θ'), and then L_N(x, y; θ')."""
    smoothing = config.label_smoothing
    losses = (partial(compute_nll_loss, inner.other_x, inner, smoothing) for inner in batch.inner)
    backward_adapted = optimizer.adapt(losses, config.inner_lr_ratio)
    backward_adapted(partial(compute_nll_loss, batch.x, batch, smoothing))


def _create_frozen_teacher(optimizer: MetaOptimizer) -> Teacher:
    """A pass on the same `x` and `y` runs once."""
    return cache(lambda x, y: compute_logits(optimizer.teacher, x, y))


def _backward_outer(
    optimizer: MetaOptimizer,
    batch: Batch,
    config: MethodConfig,
    teacher: Teacher,
    backward: Backward,
) -> None:
    """Eq. 10: L_N(x, y; θ), and through `backward` L_S(x, xᵢ), L_W(x → xᵢ) and L_N(xᵢ, y)."""
    weights = get_loss_weights(config)
    if config.teacher == "mutual":
        backward(partial(compute_mutual_losses, batch, weights, optimizer.student))
    else:
        backward_nll(optimizer, batch, config)
        backward(partial(compute_paraphrase_losses, batch, teacher(batch.x, batch.y), weights))


def backward_mtl(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """Multi-task learning: CAML's outer loss at θ, with no inner steps."""
    _backward_outer(optimizer, batch, config, _create_frozen_teacher(optimizer), optimizer.backward)


def backward_caml(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """Algorithm 1: inner steps on L_S(xᵢ, xⱼ; θ') + L_W(· → xᵢ; θ') (Eq. 9), and then Eq. 10."""
    teacher = _create_frozen_teacher(optimizer)
    weights = LossWeights(
        kl=float(config.kl_weight > 0),
        reconstruction=float(config.sentence_weight > 0),
        nll=float(config.inner_nll),
        smoothing=config.label_smoothing,
    )
    losses = (
        partial(compute_paraphrase_losses, inner, teacher(inner.x, inner.y), weights)
        for inner in batch.inner
    )
    backward_adapted = optimizer.adapt(losses, config.inner_lr_ratio)
    _backward_outer(optimizer, batch, config, teacher, backward_adapted)


def backward_self_distil(optimizer: MetaOptimizer, batch: Batch, config: MethodConfig) -> None:
    """L_W alone, from the original model on the clean source to θ on the perturbed one."""
    optimizer.backward(partial(compute_distillation_loss, batch))


def _get_maml_requirements(options: MethodOptions) -> BatchRequirements:
    return BatchRequirements(inner_steps=options.inner_steps, inner_fraction=options.inner_share)


def _get_mtl_requirements(options: MethodOptions) -> BatchRequirements:
    return BatchRequirements(
        paraphrase=True,
        reconstruction=options.sentence_weight > 0,
        cutoff=options.equivalent_cutoff or None,
        frozen_teacher=options.teacher == "base",
    )


def _get_caml_requirements(options: MethodOptions) -> BatchRequirements:
    return _get_mtl_requirements(options)._replace(
        inner_steps=options.inner_steps,
        inner_fraction=options.inner_share,
        inner_teacher_reads_paraphrase=options.inner_teacher == "equivalent",
    )


NLL = Method(backward_nll, defaults=MethodDefaults(is_baseline=True))
RDROP = Method(backward_rdrop, defaults=MethodDefaults(kl_weight=1.5))
SIMCUT = Method(
    backward_simcut,
    lambda options: BatchRequirements(cutoff=options.cutoff),
    MethodDefaults(kl_weight=1.0),
)
AUGMENT = Method(backward_augment, lambda _: BatchRequirements(paraphrase=True))
MAML = Method(backward_maml, _get_maml_requirements)
MTL = Method(backward_mtl, _get_mtl_requirements)
CAML = Method(backward_caml, _get_caml_requirements)
SELF_DISTIL = Method(backward_self_distil, lambda _: BatchRequirements(teacher_states=True))
