"""Traces a family into a graph, and the passes that prepare one for a back end.

No pass looks at a batch, or answers would depend on load.
"""
