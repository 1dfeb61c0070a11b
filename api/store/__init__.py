"""Plans, jobs, tensors and workers in SQL. Every method blocks, so routes call them in a thread."""
