"""Triton kernels.

A model's sizes are constants, and a step's are never specialized on, so that a plan has a small
set of kernels which can all be compiled at the start. Triton 3.6 passes a constant's field on to
another function only if it is a number or a type, or has been named as a `tl.constexpr`.
"""
