"""The text layer, whose entry point is `layer.py`, and the perturbations."""
