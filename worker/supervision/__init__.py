"""One machine's workers: their settings, their GPUs, and starting and restarting them.

This runs in the workers' parent process. It may import the rest of `worker`, which never imports it.
"""
