"""Kernels for the GPU, compiled by Triton."""
