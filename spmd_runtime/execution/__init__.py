"""Turns a program's steps into closures. `spmd_runtime.executor` runs them."""
