"""The terms of the cost model. Rates are held per nanosecond, in which 1 GB/s is 1 byte."""
