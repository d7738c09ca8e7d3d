"""Puts a model on a back end."""
