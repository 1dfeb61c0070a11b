"""Runs plans on real ranks: starting them, training loops, weights and checkpoints."""
