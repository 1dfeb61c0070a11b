"""Front ends turn models into graphs. They share one builder and one set of rewrites, which need no framework."""
