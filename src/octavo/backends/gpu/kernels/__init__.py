"""Triton kernels.

A model's sizes are constants, and a step's are never specialized on, so that a plan has a small
set of kernels which can all be compiled at the start.
"""
