"""The error that users are meant to read."""


class ForgewayError(Exception):
    """Something a user can mend. The message names the cause and the fix; commands print it with no traceback."""
