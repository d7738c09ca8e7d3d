"""Puts a model on a back end: in this process, or shared among ranks."""
