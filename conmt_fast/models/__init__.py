"""The Transformer, the parallel decoder of L_S, and their weight files."""
