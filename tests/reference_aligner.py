"""A dense float64 reference implementation of the aligner's EM training."""

import torch


def train_reference_table(given, emitted, iteration_count=5, null_probability=0.08, alpha=0.01):
    """Return p(emitted | given) as [emitted types, given types + 1], with the null word last."""
    row_count, column_count = (
        max(max(s, default=0) for s in side) + 1 for side in (emitted, given)
    )
    table, tension = torch.ones(row_count, column_count + 1, dtype=torch.float64), 4.0
    cooccurs = torch.zeros_like(table, dtype=torch.bool)
    cooccurs[:, -1] = True
    for iteration in range(iteration_count):
        counts, slope, curvature = torch.zeros_like(table), 0.0, 0.0
        for words, outputs in zip(given, emitted, strict=True):
            for position, output in enumerate(outputs if words else []):
                positions = (torch.arange(len(words)).double() + 0.5) / len(words)
                distance = (positions - (position + 0.5) / len(outputs)).abs()
                prior = (-tension * distance).softmax(0)
                weights = torch.cat(
                    [
                        (1 - null_probability) * prior * table[output, words],
                        null_probability * table[output, -1:],
                    ]
                )
                posterior = weights / weights.sum()
                counts[output].index_add_(0, torch.tensor([*words, column_count]), posterior)
                cooccurs[output, words] = True
                link_mass, mean = posterior[:-1].sum(), prior @ distance
                slope += link_mass * mean - posterior[:-1] @ distance
                curvature += link_mass * (prior @ (distance - mean) ** 2)
        counts = (counts + alpha) * cooccurs
        table = (counts.digamma() - counts.sum(0).digamma()).exp().where(cooccurs, 0)
        if iteration:
            tension = min(max(tension + float(slope / curvature), 0.1), 14)
    return table
