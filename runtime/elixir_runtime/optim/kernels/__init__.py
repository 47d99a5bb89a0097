"""Fused update kernels, for the GPU and for the CPU."""
