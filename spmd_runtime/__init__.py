"""Runs plans with PyTorch."""
