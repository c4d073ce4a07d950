"""The loop IR, which knows no target, and how a fused group becomes it."""
