"""Speed on cores that are shared, and the balance of work on many."""
