"""Clusters, and the time that kernels and collectives take on them."""
