"""Indices in, a batch and a state out. Workers and `num_workers=0` use the same pipeline."""
