"""Implementations of the operations. Each has a `backend` module and a `layout` module."""
