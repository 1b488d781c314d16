"""Paraphrase samplers, their pool, and synthetic pairs."""
