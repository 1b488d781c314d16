"""The default CAML step on a Transformers model in PyTorch.

Logits skip padding positions, θ' is a second module updated by foreach ops, and Adam is fused.
"""

import copy
import itertools

import torch
from eager_batches import create_batches, read_text
from timing import RoundTimer
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

LR, INNER_BATCH_DIVISOR, KL_WEIGHT, SMOOTHING = 1e-4, 16, 1.25, 0.1


def pad_sequences(sentences):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sentences)), True, -100)
    return ids.clamp(min=0), ids >= 0


def compute_logits(network, sources, targets):
    (x, x_mask), (y, y_mask) = pad_sequences(sources), pad_sequences(targets)
    hidden = network.decoder(
        input_ids=network.prepare_decoder_input_ids_from_labels(y),
        encoder_hidden_states=network.encoder(input_ids=x, attention_mask=x_mask)[0],
        encoder_attention_mask=x_mask,
        use_cache=False,
    )[0][y_mask]
    return network.lm_head(hidden * network.config.d_model**-0.5), y[y_mask]


def compute_kl_loss(logits, teacher_logits):
    log_probs = (side.float().log_softmax(-1) for side in (logits, teacher_logits))
    return functional.kl_div(*log_probs, reduction="batchmean", log_target=True)


def compute_outer_loss(logits, paraphrase_logits, labels):
    return KL_WEIGHT * compute_kl_loss(paraphrase_logits, logits) + sum(
        functional.cross_entropy(side.float(), labels, label_smoothing=SMOOTHING)
        for side in (logits, paraphrase_logits)
    )


timer = RoundTimer()
job = timer.job
tokenizer = AutoTokenizer.from_pretrained(job.pretrained)
sources, targets, pool = read_text(job)
paraphrases = [group[0] for group in pool]
sources, paraphrases, targets = (
    tokenizer(side).input_ids for side in (sources, paraphrases, targets)
)
batches = create_batches(targets, zip(sources, paraphrases, strict=True), job.batch_tokens)

model = AutoModelForSeq2SeqLM.from_pretrained(job.pretrained, dropout_rate=job.dropout)
for module in model.modules():
    if hasattr(module, "relative_attention_num_buckets"):
        module.dropout = 0.0  # conmt has no attention dropout
fast = copy.deepcopy(model).train()
theta, theta_fast = list(model.parameters()), list(fast.parameters())
optimizer = torch.optim.AdamW(theta, LR, (0.9, 0.98), fused=True)
if job.compiled:
    compute_outer_loss = torch.compile(compute_outer_loss, dynamic=True)
autocast = torch.autocast("cpu", enabled=job.precision == "bf16")

for pairs in itertools.cycle(batches):
    x, other_x, y = ([side[index] for index in pairs] for side in (sources, paraphrases, targets))
    inner = slice(max(len(pairs) // INNER_BATCH_DIVISOR, 1))
    with torch.no_grad():
        torch._foreach_copy_(theta_fast, theta)
        with autocast:
            teacher_output, _ = compute_logits(model.eval(), x[inner], y[inner])
    with autocast:
        loss = compute_kl_loss(compute_logits(fast, other_x[inner], y[inner])[0], teacher_output)
    with torch.no_grad():
        torch._foreach_add_(theta_fast, torch.autograd.grad(loss, theta_fast), alpha=-LR / 10)

    with autocast:
        logits, labels = compute_logits(model.train(), x, y)
        loss = compute_outer_loss(logits, compute_logits(fast, other_x, y)[0], labels)
    loss.backward()
    torch._foreach_add_([p.grad for p in theta], [p.grad for p in theta_fast])
    torch.nn.utils.clip_grad_norm_(theta, 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    fast.zero_grad()
    timer.record_step(len(labels))
