"""Measures kernels and collectives on the machine at hand, and fits the cost model's constants to them."""

from spmd_runtime.calibration.ranks import calibrate

__all__ = ["calibrate"]
