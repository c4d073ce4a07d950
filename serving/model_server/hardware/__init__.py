"""What the machine has, and each instance's share of it."""
