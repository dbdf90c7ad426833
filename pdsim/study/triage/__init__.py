"""From the logs, stacks and metrics of a hang to a category, a suspect and what to try next."""
