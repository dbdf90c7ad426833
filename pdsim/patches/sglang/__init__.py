"""How SGLang works where the reference engine works otherwise, as differential testing showed."""
