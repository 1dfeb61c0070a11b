"""Shardwright."""
