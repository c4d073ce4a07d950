"""The plan cache: what compiling a graph came to, kept for the next process."""
