"""What the commands report about a model: explain, census, plan and verify."""
