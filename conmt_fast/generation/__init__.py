"""Beam search and sampling over any decoder step."""
