"""The one error that users are meant to see."""


class InputError(Exception):
    """Bad input or a missing backend: the command prints the message and exits with 2.

    The message names the file, the line or key, the cause and the likely fix.
    """
