"""What production schedulers add to the plain one.

Each feature has a part that holds its state and decisions, which a patch may change, and mixins
that call that part from the engine's. A feature that is off is mixed into nothing.
"""
