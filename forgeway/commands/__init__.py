"""The commands that need only the common ground. Private."""
