"""One update: methods, losses, batches, the learner and graphs."""
