"""Which device holds which part of a tensor, and how to get from one layout to another."""
