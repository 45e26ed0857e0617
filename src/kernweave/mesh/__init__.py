"""Plans and simulates models for a mesh: a chip of many cores, each with its own memory.

The docs call such a chip a tile machine, and Graphcore calls each of its cores a tile. Whatever
users see (TOML and JSON keys, options, messages and reports) keeps that word. The code says "mesh"
and "core", because a tile is a block of a loop nest everywhere else in the compiler.
"""
