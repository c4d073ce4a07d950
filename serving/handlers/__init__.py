"""What handlers are written against. It runs in the instances."""
