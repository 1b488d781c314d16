"""The layer ops against float64, sentence by sentence."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from conmt_kernels import backends
from conmt_kernels.backends import primitives
from conmt_kernels.layers import (
    KVCacheIndex,
    PackedLayout,
    activation,
    add_norm,
    attention,
    cached_attention,
    compute_topk_log_probs,
    dropout,
    embedding,
    feed_forward,
    linear,
    use_dropout_seed,
)
from reference import TOLERANCE, append_grads, assert_close, copy_to_float64

ATTENTION = primitives.Attention, primitives.AttentionBackward
NORM = primitives.AddNorm, primitives.AddNormBackward, primitives.AddPartialSums
ACTIVATION = primitives.Activation, primitives.ActivationBackward


def round_up_dim(target, hidden_size):
    """Round `hidden_size` up to a size that the target's kernels support."""
    multiple = getattr(backends.BACKENDS.get(target.backend), "dim_multiple", 1)
    return -(-hidden_size // multiple) * multiple


def use_fixed_seed():
    return use_dropout_seed(torch.tensor([7, -3], dtype=torch.int32))


def get_keep_mask(shape, rate):
    """Return the first mask that the reference backend draws under `use_fixed_seed`."""
    with backends.default_backend("reference"), use_fixed_seed():
        return dropout(torch.ones(shape), rate) != 0


def compute_reference_attention(
    queries,
    query_lengths,
    key_value,
    key_lengths,
    head_count,
    causal,
    hidden_size,
    scale=None,
    bias=None,
):
    outputs = []
    for q, kv in zip(
        queries[: sum(query_lengths), :hidden_size].split(query_lengths),
        key_value[: sum(key_lengths), -2 * hidden_size :].split(key_lengths),
        strict=True,
    ):
        q, k, v = (t.unflatten(1, (head_count, -1)).transpose(0, 1) for t in (q, *kv.chunk(2, 1)))
        scores = q @ k.transpose(1, 2)
        if bias is not None:
            max_distance = bias.shape[1] // 2
            positions = range(q.shape[1])
            index = [
                [max_distance + max(-max_distance, min(j - i, max_distance)) for j in positions]
                for i in positions
            ]
            scores = scores + bias[:, torch.tensor(index)]
        scores = scores * (scale or (hidden_size / head_count) ** -0.5)
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        outputs.append((scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
    return functional.pad(torch.cat(outputs), (0, 0, 0, len(queries) - sum(query_lengths)))


def check_attention(
    target, dtype, expect_launches, lengths, head_count, head_dim, attention_type, padding_count
):
    hidden_size = head_count * round_up_dim(target, head_dim)
    query_lengths, key_lengths = map(list, zip(*lengths, strict=True))

    def create_packed(lengths, column_count):
        layout = PackedLayout(np.array(lengths), row_count=sum(lengths) + padding_count)
        matrix = torch.randn(layout.row_count, column_count).to(dtype).requires_grad_()
        return matrix, layout.build_varlen(target.device)

    if attention_type == "cross":
        operands = [
            create_packed(query_lengths, hidden_size),
            create_packed(key_lengths, 2 * hidden_size),
        ]
    else:
        operands, key_lengths = [create_packed(query_lengths, 3 * hidden_size)], query_lengths
    inputs = [tensor for tensor, _ in operands]
    exact, causal = copy_to_float64(*inputs), attention_type == "causal"
    expected = compute_reference_attention(
        exact[0], query_lengths, exact[-1], key_lengths, head_count, causal, hidden_size
    )
    grad_output = torch.randn_like(expected).to(dtype)
    expected = append_grads(expected, exact, grad_output)
    with expect_launches(*ATTENTION):
        actual = attention(*operands[0], *operands[-1], head_count=head_count, causal=causal)
        actual = append_grads(actual, inputs, grad_output)
    # With a single key, the query gradient is 0, so the key-value gradient sets the tolerance.
    assert_close(actual, expected, dtype, atol=TOLERANCE[dtype] * expected[-1].norm() / 10)


@settings(max_examples=8)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=5),
    head_count=st.integers(1, 2),
    head_dim=st.sampled_from([3, 16, 32, 40, 64]),
    attention_type=st.sampled_from(["self", "causal", "cross"]),
    padding_count=st.integers(0, 3),
)
def test_attention(
    target, dtype, expect_launches, lengths, head_count, head_dim, attention_type, padding_count
):
    check_attention(
        target, dtype, expect_launches, lengths, head_count, head_dim, attention_type, padding_count
    )


@pytest.mark.parametrize(
    "lengths, head_dim, attention_type, padding_count",
    [
        ([(70, 3), (2, 66)], 136, "cross", 0),  # a head in chunks, and sentences over three tiles
        ([(32, 0), (33, 0), (1, 0)], 64, "causal", 70),  # whole tiles of padding
        ([(1, 1)] * 40, 8, "self", 0),  # as many sentences as rows
        ([(1, 2)] * 20 + [(50, 3)], 32, "cross", 1),  # more queries than keys
        ([(5, 37), (5, 1), (5, 48)], 64, "cross", 18),  # more keys than queries, as in decoding
        ([(16, 0), (17, 0), (15, 0), (40, 0)], 32, "self", 0),
    ],
)
def test_attention_at_tile_boundaries(
    target, dtype, expect_launches, lengths, head_dim, attention_type, padding_count
):
    check_attention(
        target, dtype, expect_launches, lengths, 1, head_dim, attention_type, padding_count
    )


@pytest.mark.parametrize("causal, max_distance", [(False, 5), (True, 128), (False, 33)])
def test_attention_with_a_bias_and_a_scale(target, dtype, expect_launches, causal, max_distance):
    lengths, head_count, hidden_size = [19, 1, 47], 2, 32
    varlen = PackedLayout(np.array(lengths), row_count=70).build_varlen(target.device)
    inputs = [
        torch.randn(70, 3 * hidden_size).to(dtype),
        torch.randn(head_count, 2 * max_distance + 1),
    ]
    qkv, bias = (tensor.requires_grad_() for tensor in inputs)
    exact, grad_output = copy_to_float64(*inputs), torch.randn(70, hidden_size).to(dtype)
    operand = exact[0], lengths
    expected = compute_reference_attention(
        *operand, *operand, head_count, causal, hidden_size, 0.4, exact[1]
    )
    with expect_launches(*ATTENTION):
        options = {
            "head_count": head_count,
            "causal": causal,
            "scale": 0.4,
            "relative_position_bias": bias,
        }
        actual = append_grads(attention(qkv, varlen, qkv, varlen, **options), inputs, grad_output)
    assert_close(actual, append_grads(expected, exact, grad_output), dtype)


def test_add_norm_without_a_bias_is_an_rms_norm(target, dtype, expect_launches):
    inputs = [(1 + torch.randn(s)).to(dtype).requires_grad_() for s in ((9, 72), (9, 72), 72)]
    update, residual, weight = exact = copy_to_float64(*inputs)
    residual_sum = update + residual
    expected = residual_sum * (residual_sum.square().mean(1, keepdim=True) + 0.5).rsqrt() * weight
    grad_output = torch.randn_like(expected).to(dtype)
    with expect_launches(*NORM):
        actual = append_grads(add_norm(*inputs, None, eps=0.5)[1], inputs, grad_output)
    assert_close(actual, append_grads(expected, exact, grad_output), dtype)


@pytest.mark.parametrize(
    "row_count, hidden_size, rate",
    [
        (1, 5, 0.0),
        (70, 128, 0.3),
        (3, 70, 0.3),
        (35, 520, 0.0),
        (3, 2056, 0.3),
        (19, 512, 0.3),
        (9, 1024, 0.0),
    ],
)
def test_add_norm(target, dtype, expect_launches, row_count, hidden_size, rate):
    hidden_size = round_up_dim(target, hidden_size)
    shapes = (
        (row_count, hidden_size),
        (row_count, hidden_size),
        hidden_size,
        hidden_size,
        hidden_size,
    )
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    update, residual, weight, bias, update_bias = exact = copy_to_float64(*inputs)
    residual_sum = residual + (update + update_bias) * get_keep_mask(update.shape, rate) / (
        1 - rate
    )
    expected = torch.stack(
        [residual_sum, functional.layer_norm(residual_sum, [hidden_size], weight, bias)]
    )
    grad_output = torch.randn_like(expected).to(dtype)
    with expect_launches(*NORM), use_fixed_seed():
        actual = torch.stack(add_norm(*inputs[:4], update_bias=inputs[4], dropout=rate))
        actual = append_grads(actual, inputs, grad_output)
    assert_close(actual, append_grads(expected, exact, grad_output), dtype)


@pytest.mark.parametrize("seeded", [False, True])
def test_dropout_masks_are_independent(seeded):
    ones = torch.ones(2000, 128)
    with use_fixed_seed() if seeded else torch.no_grad():
        first, second = [add_norm(ones, None, ones[0], None, dropout=0.25)[0] == 0 for _ in "ab"]
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.004)
    assert first.float().mean(0).std().item() == pytest.approx((0.1875 / 2000) ** 0.5, rel=0.25)
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(16, 1)):
        assert (first & other).float().mean().item() == pytest.approx(0.0625, abs=0.002)


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: x * (x > 0),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "tanh_gelu": lambda x: x * (1 + ((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
    "silu": lambda x: x / (1 + (-x).exp()),
}


@pytest.mark.parametrize("activation_type", ACTIVATIONS)
def test_activation(target, dtype, expect_launches, activation_type):
    shape = 37, round_up_dim(target, 267)
    inputs = [(2 * torch.randn(s)).to(dtype).requires_grad_() for s in (shape, shape[1], shape)]
    x, bias, gate = exact = copy_to_float64(*inputs)
    expected = ACTIVATIONS[activation_type](x + bias) * gate * get_keep_mask(shape, 0.3) / 0.7
    grad_output = torch.randn_like(expected).to(dtype)
    with expect_launches(*ACTIVATION), use_fixed_seed():
        actual = activation(inputs[0], activation_type, bias=inputs[1], gate=inputs[2], dropout=0.3)
        actual = append_grads(actual, inputs, grad_output)
    assert_close(actual, append_grads(expected, exact, grad_output), dtype)


def attach_main_grad(param):
    param.grad_dtype = torch.float32
    param.grad = param.main_grad = torch.ones(param.shape)
    return param


def test_embedding(target, dtype, expect_launches):
    hidden_size = round_up_dim(target, 267)
    table, position_table = (
        torch.randn(9, hidden_size).to(dtype).requires_grad_(),
        torch.randn(5, hidden_size),
    )
    ids, positions = torch.randint(-2, 9, (50,)).int(), torch.randint(5, (50,)).int()
    (exact,) = copy_to_float64(table)
    vectors = [exact[i].detach() if i == 4 else exact[i] * (i >= 0) for i in ids.tolist()]
    expected = 3 * torch.stack(vectors) + position_table[positions]
    grad_output = torch.randn_like(expected).to(dtype)
    with expect_launches(primitives.Embedding, primitives.EmbeddingBackward):
        options = {"position_table": position_table, "positions": positions, "padding_idx": 4}
        actual = append_grads(embedding(table, ids, scale=3.0, **options), [table], grad_output)
    assert_close(actual, append_grads(expected, [exact], grad_output), dtype)


def test_embedding_accumulates_gradients_in_fp32(target):
    table = attach_main_grad(torch.randn(3, 8).bfloat16().requires_grad_())
    embedding(table, torch.tensor([2] + [0] * 300).int()).sum().backward()
    assert table.grad[:, 0].tolist() == [301, 1, 2]


@settings(max_examples=8)
@given(counts=st.lists(st.sampled_from([1, 2, 7, 8, 9, 63, 64, 65, 140]), min_size=1, max_size=5))
def test_embedding_accumulates_each_row_exactly_once(target, counts):
    ids = torch.arange(-1, len(counts) - 1).repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids))]
    grad_output = torch.randint(-9, 10, (len(ids), 8)).float()
    table = torch.zeros(len(counts), 8, requires_grad=True)
    embedding(table, ids.int()).backward(grad_output)
    expected = torch.zeros_like(table).index_add_(0, ids[ids >= 0], grad_output[ids >= 0])
    assert torch.equal(table.grad, expected)


def copy_misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def test_misaligned_arguments_match_aligned_results(target, dtype):
    varlen = PackedLayout(np.array([3, 2])).build_varlen(target.device)
    ids = torch.arange(5, dtype=torch.int32)
    shapes = (5, 96), (5, 96), (96,), (96,), (96, 96)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    position_table = torch.randn(5, 96)

    def compute_results(copy):
        x, other, weight, bias, matrix = map(copy, inputs)
        outputs = [
            *add_norm(x, other, weight, bias, update_bias=bias),
            activation(x, "gelu", bias=bias, gate=other),
            attention(x, varlen, x, varlen, head_count=1),
            linear(x, matrix, bias),
            embedding(matrix, ids, position_table=copy(position_table), positions=ids),
        ]
        grad_outputs = [copy(output.detach()) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grad_outputs)]

    assert_close(compute_results(copy_misaligned), compute_results(torch.clone), dtype)


def test_fp32_output_avoids_fp16_overflow(target):
    shapes = (3, 16), (16, 16), (8, 16)
    inputs = [(torch.rand(shape) * 30).half().requires_grad_() for shape in shapes]
    x, up, down = exact = copy_to_float64(*inputs)
    expected = torch.stack([(x @ up.T) @ down.T] * 2)
    assert expected.min() > torch.finfo(torch.float16).max
    grad_output = torch.rand_like(expected).float() / 100
    fused = feed_forward(*inputs[:2], None, inputs[2], out_dtype=torch.float32)
    separate = linear(linear(*inputs[:2], None), inputs[2], None, out_dtype=torch.float32)
    actual = append_grads(torch.stack([fused, separate]), inputs, grad_output)
    assert_close(actual, append_grads(expected, exact, grad_output), torch.float16)


def list_matmul_primitives(target, tensor):
    backend = backends.BACKENDS.get(target.backend)
    if backend is not None and backend.has_native_matmul(tensor):
        return [primitives.Matmul]
    return [primitives.ActivationBackward]


def check_linear(target, dtype, expect_launches, sizes, main_grad):
    row_count, hidden_size, out_features = sizes
    shapes = (
        (row_count, hidden_size),
        (round_up_dim(target, out_features), hidden_size),
        round_up_dim(target, out_features),
    )
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact, grad_output = copy_to_float64(*inputs), torch.randn(row_count, shapes[2]).to(dtype)
    expected = append_grads(functional.linear(*exact), exact, grad_output)
    with expect_launches(*list_matmul_primitives(target, inputs[0])):
        if main_grad:
            linear(inputs[0], *map(attach_main_grad, inputs[1:])).backward(grad_output)
            actual, expected = [param.grad - 1 for param in inputs[1:]], expected[2:]
        else:
            actual = append_grads(linear(*inputs), inputs, grad_output)
    assert_close(actual, expected, dtype, atol=1e-4)


@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 5, 6, 31, 64, 100, 257, 1100])] * 3),
    main_grad=st.booleans(),
)
def test_native_matmul(target, dtype, expect_launches, sizes, main_grad):
    if target.backend != "cpu":
        pytest.skip("only the CPU backend has a native matmul")
    check_linear(target, dtype, expect_launches, sizes, main_grad)


@pytest.mark.parametrize("main_grad", [False, True])
def test_linear(target, dtype, expect_launches, main_grad):
    check_linear(target, dtype, expect_launches, (70, 24, 267), main_grad)


@pytest.mark.parametrize("row_count, hidden_size", [(1, 4), (70, 64)])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_feed_forward(target, dtype, expect_launches, row_count, hidden_size, rate):
    ffn_dim = 2 * hidden_size
    shapes = (row_count, hidden_size), (ffn_dim, hidden_size), ffn_dim, (hidden_size, ffn_dim)
    inputs = [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]
    exact = copy_to_float64(*inputs)
    keep_mask = get_keep_mask((row_count, ffn_dim), rate)
    expected = (functional.linear(*exact[:3]).relu() * keep_mask / (1 - rate)) @ exact[3].T
    grad_output = torch.randn_like(expected).to(dtype)
    with expect_launches(*list_matmul_primitives(target, inputs[0])), use_fixed_seed():
        actual = append_grads(feed_forward(*inputs, dropout=rate), inputs, grad_output)
    assert_close(actual, append_grads(expected, exact, grad_output), dtype)


def test_unsupported_hidden_size_falls_back_to_the_reference(target):
    x, weight = torch.randn(3, 5), torch.randn(5)
    expected = functional.layer_norm(x.double(), [5], weight.double(), weight.double())
    assert_close([add_norm(x, None, weight, weight)[1]], [expected])


@pytest.mark.parametrize("head_dim", [21, 64, 264])
def test_cached_attention_follows_reordered_hypotheses(target, dtype, head_dim, expect_launches):
    hidden_size = 2 * round_up_dim(target, head_dim)
    slots = torch.arange(3 * 40, dtype=torch.int32).view(40, 3).T.contiguous()
    cache = torch.full((3 * 40, 2 * hidden_size), torch.nan, dtype=dtype)
    history = torch.zeros(3, 0, 3 * hidden_size)
    bias = torch.randn(2, 7) if head_dim % 2 else None
    for position in range(36):
        qkv = torch.randn(3, 3 * hidden_size).to(dtype)
        history = torch.cat([history.double(), qkv[:, None].double()], 1)
        if position in (0, 1, 16, 34, 35):
            lengths = [position + 1] * 3
            all_qkv = history.flatten(0, 1)
            float64_bias = None if bias is None else bias.double()
            expected = compute_reference_attention(
                all_qkv, lengths, all_qkv, lengths, 2, True, hidden_size, 0.2, float64_bias
            )
            cache_index = KVCacheIndex(slots, torch.full((3,), position, dtype=torch.int32))
            with expect_launches(primitives.CachedAttention):
                out = cached_attention(
                    qkv, cache, cache_index, head_count=2, scale=0.2, relative_position_bias=bias
                )
            assert_close([out], [expected[position :: position + 1]], dtype)
        else:
            cache[slots[:, position]] = qkv[:, hidden_size:]
        parents = torch.randint(3, (3,))
        slots[:, : position + 1] = slots[parents, : position + 1]
        history = history[parents]


@pytest.mark.parametrize("vocab_size, padding", [(9, 0), (4001, 0), (4001, 31), (8200, 0)])
def test_topk_log_probs(target, dtype, vocab_size, padding, expect_launches):
    logits = torch.full((4, vocab_size + padding), torch.nan, dtype=dtype)[:, :vocab_size]
    logits.copy_(3 * torch.randn(4, vocab_size))
    logits[1] = logits[1].clamp(max=1)  # ties
    logits[2, 1::2048] = 20  # one thread holds several of the best
    logits[3, 4:-3] = -torch.inf
    allowed_token_mask = torch.arange(vocab_size) % 3 > 0
    allowed_token_mask[-3:] = True
    with expect_launches(primitives.TopKLogProbs):
        topk_ids, log_probs = compute_topk_log_probs(logits, allowed_token_mask, 5, eos_id=3)
    exact = logits.double().log_softmax(-1)
    expected = torch.cat([exact[:, allowed_token_mask].topk(5).values, exact[:, 3:4]], 1)
    assert_close([log_probs, exact.gather(1, topk_ids)], [expected, expected[:, :5]])
    assert allowed_token_mask[topk_ids].all()
    assert all(len(set(row)) == 5 for row in topk_ids.tolist())


def test_ranks_beyond_the_allowed_tokens_have_zero_probability(target):
    _, log_probs = compute_topk_log_probs(torch.zeros(1, 8), torch.arange(8) == 5, 3, eos_id=0)
    assert log_probs[0].exp().tolist() == pytest.approx([1 / 8, 0, 0, 1 / 8])


def run_attention(qkv, varlen_rows=3, head_count=2, **options):
    varlen = PackedLayout(np.array([varlen_rows])).build_varlen()
    return attention(qkv, varlen, qkv, varlen, head_count=head_count, **options)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: run_attention(x, head_count=3), r"hidden_size \(8\) .* head_count \(3\)"),
        (lambda x: run_attention(x, varlen_rows=4), "query_varlen must describe 3 rows; got 4"),
        (lambda x: run_attention(x, relative_position_bias=x[:2]), r"\(24\) must be odd"),
        (lambda x: add_norm(x, x[:2], x[0], None), r"residual.shape must be \[3, 24\]; got \[2"),
        (lambda x: add_norm(x, x, x[0].half(), None), "weight.dtype must be torch.float32"),
        (lambda x: embedding(x, torch.arange(2)), "ids.dtype must be torch.int32"),
        (lambda x: embedding(x, torch.arange(2).int(), position_table=x), "positions must not"),
        (lambda x: linear(x.half(), x[:, :5].half(), None), r"left.shape\[1\] \(24\)"),
        (lambda x: compute_topk_log_probs(x, x[0] > 0, 25, eos_id=0), r"top_k \(25\)"),
        (lambda x: compute_topk_log_probs(x, x[0] > 0, 2, eos_id=24), r"eos_id \(24\)"),
        (lambda x: PackedLayout(np.array([2, 2]), row_count=3), r"row_count \(3\)"),
        (lambda x: PackedLayout(np.array([2, 0])), "lengths must be positive; got 0"),
    ],
)
def test_invalid_arguments_raise_specific_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(3, 24))


@pytest.mark.parametrize("thread_count", [2, 3])
def test_split_k_weight_gradient(dtype, thread_count):
    inputs = [torch.randn(shape).to(dtype) for shape in ((1543, 21), (37, 21), (37,))]
    grad_output = torch.randn(1543, 37).to(dtype)
    x, weight, bias = (tensor.clone().requires_grad_() for tensor in inputs)
    weight.main_grad = torch.ones(37, 21)
    bias.main_grad = torch.ones(37)
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        linear(x, weight, bias).backward(grad_output)
    finally:
        torch.set_num_threads(previous_count)
    expected = [1 + grad_output.double().T @ inputs[0].double(), 1 + grad_output.double().sum(0)]
    assert_close([weight.main_grad, bias.main_grad], expected, dtype)
