"""The launch plan: what runs when, in which memory, and the Python that carries it out."""
