"""What the server's processes say to each other, and the connections that carry it. Nothing is pickled."""
