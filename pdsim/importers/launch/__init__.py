"""The scenario that `pdsim init` writes: a template, or the user's SGLang command lines."""
