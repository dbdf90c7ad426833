"""What runs in SGLang's interpreter. It may import msgspec, numpy and pdsim's plain data."""
