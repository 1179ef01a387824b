"""Child processes that never outlive their parent: `child` starts one, and `guardian` ends its process group.

The launcher, the supervisor and the children themselves all use it, so it imports only `errors`.
"""
