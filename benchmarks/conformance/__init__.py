"""Shardwright against recorded behaviour of XLA, MindSpore and Paddle, through the public request interface."""
