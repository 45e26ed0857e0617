"""The generators for CPUs, with the register tile and the default schedules that they share."""
