"""Chooses the tensor splits and the pipeline stages."""
