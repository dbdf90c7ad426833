"""A PTX interpreter whose threads are actors of a flag protocol."""
