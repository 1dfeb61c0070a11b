"""Captures PyTorch modules. This is the only part of the planner that imports torch."""

from planner.frontends.pytorch.capturing import capture

__all__ = ["capture"]
