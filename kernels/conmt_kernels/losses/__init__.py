"""The fused losses: their validation, chunking and autograd, shared by all backends."""
