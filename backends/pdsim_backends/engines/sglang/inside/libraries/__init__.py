"""What SGLang is given in place of the libraries on which it would block."""
