"""Starting a broker and workers, on this machine or on Ray, and making their keys.

It may import `worker`, `processes` and `protocol`, but no client. The broker is started by its module's name.
"""
