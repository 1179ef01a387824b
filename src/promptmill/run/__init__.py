"""Files as jobs: rows of files become requests, outputs become records, and a run can be resumed.

It may import everything but the gateway and the commands.
"""
