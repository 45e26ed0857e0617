"""The forms in which each family of models writes tool calls and reasoning.

records.py holds the formats as data, and dialect.py finds the one that a chat template uses.
history.py fits messages to that template. reader.py splits a reply into its parts. grammar.py
writes the grammar of a reply, which constraint.py enforces with llguidance.
"""
