"""The simulated engine, which needs no model and no GPU. `engine` implements the `Engine` protocol.

It may import what `engines` shares between engines, but not the vLLM engine.
"""
