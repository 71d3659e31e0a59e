"""The classic experiments. Each module's `run` is the command of the same name."""
