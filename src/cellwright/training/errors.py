class RunError(Exception):
    """A run cannot be opened or continued. The message is one line that names the cause and the cure."""
