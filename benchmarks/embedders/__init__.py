"""The parts of `embed.py`."""
