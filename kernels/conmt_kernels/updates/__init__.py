"""The fused weight updates: their validation and dispatch, shared by all backends."""
