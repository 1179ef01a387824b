"""Live and stored jobs as a client sees them, with prompts encoded into rows and outputs decoded from them.

It may import `transport` and the options of a call, but not the client classes.
"""
