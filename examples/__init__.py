"""Programs that use Kernweave as its users would."""
