"""A machine of many tiles as a target: its description, the planner and the simulator."""
