"""Ways to do less work for the same result. Each is mixed in beneath any patch.

`--literal` leaves them out, and a property test holds the two ways to the same result.
"""
