"""Finds the fastest decisions that fit.

space.py      the configurations: a mesh, a pipeline and a number of micro-batches
problem.py    one configuration as a numeric problem for the solver
driver.py     best-first search over configurations, pruned by lower bounds
"""
