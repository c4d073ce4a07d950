"""What the processes of a cluster say to each other, and the connections that carry it."""
