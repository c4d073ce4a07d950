"""Shows what the compiler did."""
