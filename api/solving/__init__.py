"""Solves plan jobs in child processes."""
