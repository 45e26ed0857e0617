"""The frontend for ONNX, the protobuf format that most frameworks export models to.

reader.py parses a file, importer.py walks its graph, and scope.py converts each node.

A converter is a function that takes a `Site` (site.py), which is one node with its inputs and
attributes, and returns the nodes of its outputs. To support a new operator, add a converter to
`CONVERTERS` in the module for its family, such as arithmetic.py or movement.py. A new module also
needs a line in registry.py. An operator with no converter is expanded from the function body that
the standard gives it, if it has one.

An operator that has subgraphs, sequences or optionals goes in one of the tables called
`STRUCTURES`, which importer.py gathers. values.py has the kinds of value that those work on. A
converter never sees a tensor whose rank depends on the call: forks.py calls it once for each rank.
"""
