"""Language models from a config.json and safetensors, as graphs of one step over their state."""
