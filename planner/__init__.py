"""From a graph and a cluster to a plan: rules, layouts, search, lowering and reports."""
