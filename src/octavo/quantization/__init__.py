"""Reads how a checkpoint is quantized, and chooses the formats that its weights are kept in."""
