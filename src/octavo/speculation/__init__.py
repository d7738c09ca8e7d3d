"""Guesses the next tokens of sequences, so that one step can check several.

Each position is drawn as it would be alone, and a guess is kept only if it is what was drawn. So
nothing here can change an answer, and all of it may depend on load and on the clock.
"""
