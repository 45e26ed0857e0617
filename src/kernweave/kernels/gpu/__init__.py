"""The generators for GPUs. They share the loop IR and the emitter's fused reads and stores."""
