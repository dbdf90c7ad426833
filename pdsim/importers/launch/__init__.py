"""The scenario that `pdsim init` writes: a template, or the user's own deployment.

`read` finds each server's command in a script, a manifest or a log, as a `Launch`. `conversion`
turns those into a scenario's keys, and `scenario_text` writes them out.
"""
