"""Forward passes on real memory: the checksum model and the Llama architecture."""
