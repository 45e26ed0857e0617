"""The frontend for the JSON graphs of DynamicDispatch, AMD's operator library for its NPUs.

A file lists ops over tensors of fixed shapes, which lie at given offsets in a few packed buffers.
The weights are in other files. metadata.py parses a file, model.py joins it with its weights and
parameters, and importer.py converts it.

To support a new op type, add its shape rule to `RULES` in shapes.py, and its converter to
`CONVERTERS` in operators.py. An attr that the converter reads also needs a line in parameters.py.
"""
