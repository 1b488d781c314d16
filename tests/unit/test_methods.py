"""The methods' gradients against float64 transcriptions of their equations."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import factories
from conmt_fast import api
from conmt_fast.config.resolved import MethodConfig
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus
from conmt_fast.data.tokens import MASK_ID, PAD_ID
from conmt_fast.models.builtin import ParallelDecoder
from conmt_fast.models.config import DropoutConfig
from conmt_fast.runtime.devices import Hardware
from conmt_fast.training import losses
from conmt_fast.training.batch import BatchRequirements
from conmt_fast.training.collator import Collator, MicroBatchSample
from conmt_fast.training.losses import Student
from conmt_fast.training.methods import get_method
from conmt_kernels import default_backend
from conmt_kernels.backends.interface import record_launches
from conmt_kernels.backends.primitives import Matmul
from conmt_kernels.layers import PackedLayout, use_dropout_seed
from reference import compute_relative_error
from reference_model import ReferenceModel, compute_kl, compute_nll

PAIR_INDICES = np.arange(7)
DEFAULT = factories.create_config(
    kl_weight=0.7, inner_steps=2, inner_share=0.5, inner_lr_ratio=0.03
)
PAPER = replace(DEFAULT, teacher="base", inner_teacher="equivalent", inner_share=1.0)
PAPER = replace(PAPER, kl_weight=0.5, sentence_weight=0.5, equivalent_weight=0.0)


def compute_gradients(loss, weights, **options):
    return torch.autograd.grad(loss, list(weights.values()), materialize_grads=True, **options)


def flatten_all(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def split_sentences(tokens, values):
    layout = PackedLayout.from_varlen(tokens.varlen)
    return [chunk.tolist() for chunk in values[: layout.token_count].split(layout.lengths.tolist())]


def list_sequences(tokens):
    """Return each sentence's labels for a target, or its ids for a source."""
    return split_sentences(tokens, tokens.ids if tokens.labels is None else tokens.labels)


def count_tokens(tokens):
    return PackedLayout.from_varlen(tokens.varlen).token_count


class RecordedUpdate:
    """Runs the backward passes of one update, and keeps its batches and kernel launches."""

    def __init__(
        self, config, micro_batch_count=1, dtype=torch.float32, model=None, **model_fields
    ):
        torch.manual_seed(0)
        model = model or factories.create_random_model(**model_fields)
        teacher = factories.create_random_model(**model_fields).to(dtype).requires_grad_(False)
        decoder = None
        if config.sentence_weight:
            decoder = factories.perturb_parameters(ParallelDecoder(model.config, layer_count=1))
        self.config, self.model_config = config, model.config
        self.teacher = teacher if config.teacher == "base" else None
        self.optimizer = optimizer = factories.create_optimizer(
            Student(model, decoder), config, Hardware(factories.CPU, dtype), self.teacher
        )
        optimizer.lr.fill_(1.0)
        method = get_method(config.method)
        data = CorpusMixture(WeightedCorpus(factories.create_corpus(len(PAIR_INDICES))))
        requirements = method.get_requirements(config)
        batch_tokens = data.epoch_token_count / micro_batch_count
        collator = Collator(data, optimizer.student.model, requirements, batch_tokens)
        self.samples = collator.split(PAIR_INDICES, micro_batch_count, key=(0,))
        counts = sum(sample.compute_counts() for sample in self.samples)
        self.batches = [sample.build_batch(counts) for sample in self.samples]
        with record_launches() as self.launches:
            for batch in self.batches:
                with use_dropout_seed(batch.seed):
                    method.backward(optimizer, batch, config.get_group(MethodConfig))
        self.gradient = flatten_all(
            optimizer.layout.get_views(optimizer.grads / optimizer.loss_scale.value).values()
        )
        self.theta = factories.copy_to_float64(optimizer.get_weights())
        self.token_count = sum(count_tokens(batch.y) for batch in self.batches)

    def compute_log_probs(self, weights, x, y):
        return ReferenceModel(weights, self.model_config).all_log_probs(
            list_sequences(x), list_sequences(y)
        )

    def compute_nll(self, weights, x, y):
        return compute_nll(self.compute_log_probs(weights, x, y), list_sequences(y))

    def compute_reconstruction_terms(self, weights, batch):
        model, a = ReferenceModel(weights, self.model_config), list_sequences(batch.other_x)
        b = list_sequences(batch.reconstruction.a_then_b)[len(a) :]
        return model.compute_reconstruction_terms(a, b), model.compute_reconstruction_terms(b, a)

    def assert_matches(self, loss, tolerance=1e-4):
        expected = flatten_all(compute_gradients(loss, self.theta))
        assert compute_relative_error(self.gradient, expected) < tolerance
        terms = self.optimizer.step().to_dict()
        assert terms["loss"].item() == pytest.approx(loss.item(), rel=1e-5)
        return terms


@pytest.mark.parametrize(
    "model_fields", [{"pre_norm": True}, {"pre_norm": False}, {"use_dlcl": True}]
)
@pytest.mark.parametrize("micro_batch_count, recompute", [(1, False), (3, True)])
def test_micro_batches_add_up_to_the_gradient_of_one_batch(
    model_fields, micro_batch_count, recompute
):
    config = factories.create_config(method="nll", recompute=recompute)
    update = RecordedUpdate(config, micro_batch_count, **model_fields)
    batch_sizes = {count_tokens(batch.y) for batch in update.batches}
    assert len(batch_sizes) >= min(micro_batch_count, 2)  # the sizes differ
    total = sum(update.compute_nll(update.theta, batch.x, batch.y) for batch in update.batches)
    update.assert_matches(total / update.token_count, 1e-5)


def test_recomputed_layers_repeat_their_dropout():
    def compute_gradient(recompute):
        torch.manual_seed(1)
        model = factories.create_model(factories.create_model_config(), DropoutConfig(0.3, 0.3))
        return RecordedUpdate(replace(DEFAULT, recompute=recompute), model=model).gradient

    assert compute_relative_error(compute_gradient(True), compute_gradient(False)) < 1e-5


def test_augment():
    update = RecordedUpdate(factories.create_config(method="augment"), 2)
    sums = (
        update.compute_nll(update.theta, x, b.y) for b in update.batches for x in (b.x, b.other_x)
    )
    update.assert_matches(sum(sums) / (2 * update.token_count))


def test_rdrop(monkeypatch):
    # Two fixed masks on the hidden states replace the two passes' dropout.
    masks, logits = 2 * (torch.rand(2, 1, 16) < 0.5), losses._bind_output_layer
    unused = iter(masks)
    monkeypatch.setattr(
        losses, "_bind_output_layer", lambda model, hidden: logits(model, hidden * next(unused))
    )
    update = RecordedUpdate(replace(DEFAULT, method="rdrop"))
    (batch,), classify, passes = update.batches, ReferenceModel.classify, []
    for mask in masks:
        monkeypatch.setattr(
            ReferenceModel, "classify", lambda m, h, mask=mask: classify(m, h * mask)
        )
        passes.append(update.compute_log_probs(update.theta, batch.x, batch.y))
    p, q = passes
    labels, symmetric_kl = list_sequences(batch.y), compute_kl(p, q) + compute_kl(q, p)
    total = compute_nll(p, labels) + compute_nll(q, labels) + 0.7 * symmetric_kl
    terms = update.assert_matches(total / (2 * update.token_count))
    expected_kl = symmetric_kl.item() / (2 * update.token_count)
    assert terms["L_W"].item() == pytest.approx(expected_kl, rel=1e-4)


def test_simcut():
    update = RecordedUpdate(replace(DEFAULT, method="simcut", cutoff=0.3))
    (batch,), cut = update.batches, []
    cut_y = [[*ids[1:], 0] for ids in split_sentences(batch.cut_y, batch.cut_y.ids)]
    for text, original in ((list_sequences(batch.other_x), batch.x), (cut_y, batch.y)):
        cut.append([[None if token == PAD_ID else token for token in ids] for ids in text])
        assert 0.1 < np.mean([token is None for ids in cut[-1] for token in ids]) < 0.45
        tokens, uncut = np.concatenate(text), np.concatenate(list_sequences(original))
        assert ((tokens == PAD_ID) | (tokens == uncut)).all()
    uncut = update.compute_log_probs(update.theta, batch.x, batch.y)
    divergence = compute_kl(
        uncut, ReferenceModel(update.theta, update.model_config).all_log_probs(*cut)
    )
    update.assert_matches(
        (compute_nll(uncut, list_sequences(batch.y)) + 0.7 * divergence) / update.token_count
    )


def sum_means(term_lists):
    return sum(sum(terms) / max(len(terms), 1) for terms in term_lists)


def compute_meta_objective(update, theta, inner_lr, exact=False):
    """Return Eq. 3 to 5, or 9 and 10, as a function of θ, and the last θ'."""
    config = update.config
    teacher_weights = update.teacher.state_dict() if update.teacher else update.theta
    frozen = factories.copy_to_float64(teacher_weights)
    log_probs = update.compute_log_probs
    total, reconstruction_terms = 0, ([], [])
    for batch in update.batches:
        fast = theta
        assert len(batch.inner) == (0 if config.method == "mtl" else config.inner_steps)
        for inner in batch.inner:
            nll_weight = config.method == "maml" or config.inner_nll
            loss = nll_weight * update.compute_nll(fast, inner.other_x, inner.y)
            if config.method == "caml" and config.kl_weight:
                teacher = log_probs(frozen, inner.x, inner.y).detach()
                loss = loss + compute_kl(teacher, log_probs(fast, inner.other_x, inner.y))
            loss = loss / count_tokens(inner.y)
            if config.sentence_weight:
                loss = loss + sum_means(update.compute_reconstruction_terms(fast, inner))
            grads = compute_gradients(loss, fast, create_graph=exact)
            steps = zip(fast.items(), grads, strict=True)
            fast = {name: weight - inner_lr * grad for (name, weight), grad in steps}

        x, y = batch.x, batch.y
        if config.method == "maml":
            total += update.compute_nll(fast, x, y)
            continue
        teacher = log_probs(frozen, x, y).detach() if update.teacher else log_probs(theta, x, y)
        total += update.compute_nll(theta, x, y)
        total += config.equivalent_weight * update.compute_nll(fast, batch.other_x, y)
        total += config.kl_weight * compute_kl(teacher, log_probs(fast, batch.other_x, y))
        if config.sentence_weight:
            batch_terms = update.compute_reconstruction_terms(fast, batch)
            for collected, terms in zip(reconstruction_terms, batch_terms, strict=True):
                collected += terms
    # Each term's mean is over its own tokens in the whole update.
    reconstruction_loss = sum_means(reconstruction_terms)
    return total / update.token_count + config.sentence_weight * reconstruction_loss, fast


@pytest.mark.parametrize(
    "config, micro_batch_count, backend",
    [
        (DEFAULT, 2, "cpu"),
        (replace(DEFAULT, inner_steps=1, inner_lr_ratio=0.06), 1, "cpu"),
        (PAPER, 1, "cpu"),
        (replace(PAPER, inner_share=0.34, inner_teacher="original"), 2, "reference"),
        (replace(PAPER, inner_nll=True), 1, "cpu"),
        (replace(PAPER, sentence_weight=0.0), 1, "cpu"),
        (replace(PAPER, kl_weight=0.0), 1, "cpu"),
        (replace(DEFAULT, sentence_weight=0.2), 1, "cpu"),
        (replace(DEFAULT, method="maml"), 2, "cpu"),
    ],
)
def test_first_order_meta_gradient(config, micro_batch_count, backend):
    with default_backend(backend):
        update = RecordedUpdate(config, micro_batch_count)
    loss, fast = compute_meta_objective(update, update.theta, config.inner_lr_ratio)
    relative_distance = compute_relative_error(
        flatten_all(fast.values()), flatten_all(update.theta.values())
    )
    without_steps = compute_gradients(
        compute_meta_objective(update, update.theta, 0.0)[0], update.theta
    )
    assert compute_relative_error(update.gradient, flatten_all(without_steps)) > 0.02
    terms = update.assert_matches(loss)
    assert terms["inner_move"].item() == pytest.approx(relative_distance, rel=1e-3)
    weights = {
        "L_N": 1,
        "L_W": config.kl_weight,
        "L_S": config.sentence_weight,
        "L_N_i": config.equivalent_weight,
    }
    assert sum(weights[name] * terms[name] for name in terms.keys() & weights) == pytest.approx(
        loss.item(), rel=1e-5
    )


@pytest.mark.parametrize("config", [DEFAULT, PAPER])
def test_mtl(config):
    update = RecordedUpdate(replace(config, method="mtl"), 2)
    update.assert_matches(compute_meta_objective(update, update.theta, 0.0)[0])


def test_the_exact_meta_gradient_equals_finite_differences():
    student = Student(factories.create_random_model())
    update = RecordedUpdate(replace(DEFAULT, method="maml"), model=copy.deepcopy(student.model))
    (batch,) = update.batches

    def bind_loss(x, batch):
        return lambda model: losses.compute_nll_loss(x, batch, 0.1, model)["loss"]

    inner = [bind_loss(inner_batch.other_x, inner_batch) for inner_batch in batch.inner]
    outer = api.meta_step(student, inner, bind_loss(batch.x, batch), 0.03, second_order=True)
    exact = flatten_all(compute_gradients(outer, dict(student.named_parameters())))
    assert compute_relative_error(exact, update.gradient) > 0.05
    direction = {name: 1e-7 * torch.randn_like(weight) for name, weight in update.theta.items()}
    upper, lower = (
        compute_meta_objective(
            update, {n: w + sign * direction[n] for n, w in update.theta.items()}, 0.03
        )[0]
        for sign in (1, -1)
    )
    slope = exact.double() @ flatten_all(direction.values())
    assert slope.item() == pytest.approx((upper - lower).item() / 2, rel=1e-3, abs=0)
    objective = compute_meta_objective(update, update.theta, 0.03, exact=True)[0]
    expected = flatten_all(compute_gradients(objective, update.theta))
    assert compute_relative_error(exact, expected) < 1e-4


def test_mask_predict_learns_and_compares_the_masked_positions_and_the_length():
    update = RecordedUpdate(
        replace(DEFAULT, method="mtl", equivalent_weight=0.0), length_class_count=12
    )
    (batch,), model = update.batches, ReferenceModel(update.theta, update.model_config)
    targets = update.samples[0].y.tolist()
    masks = [torch.tensor(ids) == MASK_ID for ids in split_sentences(batch.y, batch.y.ids)]
    assert all(mask.any() and not mask[-1] for mask in masks)
    assert not all(mask[:-1].all() for mask in masks)

    def compute_log_probs(sources):
        rows = []
        for x, y, mask in zip(list_sequences(sources), targets, masks, strict=True):
            rows += [*model.filled_log_probs("filler", x, y, mask)[mask], model.length_log_probs(x)]
        return torch.stack(rows)

    labels = [
        [*np.array(y)[mask.numpy()], 14 + len(y) - 1]
        for y, mask in zip(targets, masks, strict=True)
    ]
    p, q = compute_log_probs(batch.x), compute_log_probs(batch.other_x)
    update.assert_matches((compute_nll(p, labels) + 0.7 * compute_kl(p, q)) / len(p))


@pytest.mark.parametrize("second_order", [False, True])
def test_the_meta_step_of_a_users_model_on_a_quadratic(second_order):
    model = torch.nn.Linear(3, 1, bias=False)
    theta, curvature = model.weight.detach().clone(), torch.tensor([1.0, 2.0, 3.0])
    inner = [lambda m: (curvature * m.weight**2).sum() / 2] * 2
    api.meta_step(
        model, inner, lambda m: (m.weight**2).sum() / 2, 0.1, second_order=second_order
    ).backward()
    torch.testing.assert_close(
        model.weight.grad, theta * (1 - 0.1 * curvature) ** (4 if second_order else 2)
    )
    assert torch.equal(model.weight, theta)


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.15), (torch.float16, 0.06)])
@pytest.mark.parametrize("config", [DEFAULT, PAPER])
def test_mixed_precision_follows_fp32(config, dtype, tolerance):
    update = RecordedUpdate(config, 2, dtype)
    optimizer = update.optimizer
    assert optimizer.theta.master.dtype == optimizer.grads.dtype == torch.float32
    assert compute_relative_error(update.gradient, RecordedUpdate(config, 2).gradient) < tolerance
    optimizer.step()
    assert torch.equal(
        optimizer.student.model.embedding, optimizer.get_weights()["embedding"].to(dtype)
    )


def test_an_overflow_in_an_inner_step_skips_the_outer_step():
    optimizer = RecordedUpdate(factories.create_config(method="nll"), 1, torch.float16).optimizer
    before, scale = optimizer.theta.master.clone(), optimizer.loss_scale.value.item()
    optimizer.adapt([lambda fast: {"loss": fast.model.embedding.float().sum() * math.inf}], 0.1)
    assert optimizer.step().to_dict()["skipped"]
    assert torch.equal(optimizer.theta.master, before)
    assert optimizer.loss_scale.value.item() == scale / 2
    assert not optimizer.get_state()["adam_steps"].any()
    assert not optimizer.grads.any()


@pytest.mark.parametrize(
    "options, matmul_count",
    [({"method": "nll"}, 3), ({"method": "mtl"}, 6), ({"method": "rdrop"}, 6)],
)
def test_no_matmul_over_the_vocabulary_is_redundant(options, matmul_count):
    update = RecordedUpdate(replace(DEFAULT, **options))
    launched = [launch.primitive for launch in update.launches]
    sizes = [(p.row_count, p.column_count, p.inner_size) for p in launched if isinstance(p, Matmul)]
    if not sizes:
        pytest.skip("this processor uses torch's matmuls")
    assert sum(update.model_config.padded_vocab_size in shape for shape in sizes) == matmul_count


@pytest.mark.parametrize("pool_size", [1, 2, 5])
def test_an_inner_step_reads_two_distinct_paraphrases_and_each_epoch_a_new_one(pool_size):
    corpus = factories.create_corpus(len(PAIR_INDICES), pool_size)
    pool, sources = corpus.pool.sentences.tolist(), corpus.source.tolist()
    groups = [pool[index * pool_size : (index + 1) * pool_size] for index in PAIR_INDICES]
    requirements = BatchRequirements(
        paraphrase=True, inner_steps=10, inner_teacher_reads_paraphrase=True
    )
    collator = Collator(
        CorpusMixture(WeightedCorpus(corpus)),
        factories.create_random_model(),
        requirements,
        token_count=40,
    )
    samples = [
        MicroBatchSample(collator, PAIR_INDICES, key=(0,), epoch=epoch)
        for epoch in range(pool_size)
    ]
    batches = [sample.build_batch(sample.compute_counts()) for sample in samples]
    by_epoch = zip(*(list_sequences(batch.other_x) for batch in batches), strict=True)
    assert list(map(sorted, by_epoch)) == list(map(sorted, groups))
    for inner in batches[0].inner:
        variants = map(list_sequences, (inner.other_x, inner.x))
        for source, group, a, b in zip(sources, groups, *variants, strict=True):
            others = list(group)
            others.remove(a)
            assert b in (others or [source])


def test_inner_steps_have_one_shape_and_hold_matching_sentences():
    corpus = factories.create_corpus(400, paraphrase_count=1)
    sides = corpus.source, corpus.target, corpus.pool.sentences
    triples = list(zip(*(side.tolist() for side in sides), strict=True))
    data = CorpusMixture(WeightedCorpus(corpus))
    collator = Collator(
        data,
        factories.create_random_model(),
        BatchRequirements(inner_steps=8, inner_fraction=0.125),
        data.epoch_token_count / 5,
    )
    samples = collator.split(np.arange(400), 4, key=(0,))  # larger than the collator's token_count
    batches = [sample.build_batch(sample.compute_counts()) for sample in samples]
    inner_batches = [inner for batch in batches for inner in batch.inner]
    assert len({(len(b.x.ids), len(b.other_x.ids), len(b.y.ids)) for b in inner_batches}) == 1
    assert 0.8 < sum(count_tokens(inner.y) for inner in inner_batches) / data.epoch_token_count < 1
    for inner in inner_batches:
        assert inner.counts[0] == count_tokens(inner.y)
        actual = zip(*map(list_sequences, (inner.x, inner.y, inner.other_x)), strict=True)
        assert all(triple in triples for triple in actual)
