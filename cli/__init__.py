"""The `torchkiln` command. It only parses and prints, and imports torch only for a command that needs it."""
