"""Explains, compares, re-prices and exports plans, from the plan alone. Nothing here loads the search or PyTorch."""
