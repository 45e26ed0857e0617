"""The auto-tuner, which times schedules on this machine and records them in a table."""
