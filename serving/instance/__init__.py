"""An instance: the process that runs one copy of a handler."""
