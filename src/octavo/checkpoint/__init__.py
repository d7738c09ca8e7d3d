"""Finds a model's files and reads its tensors. Nothing in a checkpoint is ever run."""
