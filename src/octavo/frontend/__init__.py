"""Text to requests, and the engine's tokens back to text."""
