"""Reads ONNX files as graphs for inference."""

from planner.frontends.onnx.files import load_onnx_weights
from planner.frontends.onnx.translation import load_onnx

__all__ = ["load_onnx", "load_onnx_weights"]
