"""The all-reduce algorithms. pdsim.protocols.choice says which one a tensor gets."""
