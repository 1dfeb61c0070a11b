"""Moves tiles between ranks, in one process or through torch.distributed."""
