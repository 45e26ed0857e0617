"""Speculative decoding: guessing the next tokens, so that one step of the model checks several.

A source gives guesses, and the policy decides how many of them are worth checking. The model still
chooses every token itself, so no source can change a reply.
"""
