"""The launcher: it starts the ranks, runs the router and the judge, and ends everything."""
