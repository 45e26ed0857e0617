"""The frontends. Each reads one model format and builds a graph, and does nothing more.

Each format has a folder. The modules beside the folders find and open a model's files. Operators
that several formats have are built in `kernweave.lowerings`.
"""
