"""SGLang imports this after loading weights, even when it quantises nothing."""

from hollow import hollow_out

__getattr__ = hollow_out(__name__)
