"""The frontend for the kernel descriptions of AKG, MindSpore's automatic kernel generator.

A description is a JSON file that lists the ops of one fused kernel, with every tensor's type and
fixed shape. description.py parses it, and importer.py converts it.

A converter takes a `Site` (site.py) and returns the op's result. To support a new op, add a
converter to `CONVERTERS` in arithmetic.py, movement.py or products.py.
"""
