"""Live and stored jobs: the calls that clients make on them, feeding them to a scheduler, and reading outputs.

It may import all of the broker but `core` and `server`.
"""
