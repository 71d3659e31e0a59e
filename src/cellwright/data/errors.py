class InputError(ValueError):
    """A file or an option is wrong. The message is one line that names the place and the cure."""
