"""Self-contained HTML pages. Python works out the geometry, and the templates draw it as SVG."""
