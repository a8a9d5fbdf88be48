"""Detached jobs: scripts that keep running after `nes start` has exited.

Workers stop the queries of a client whose lease expires, and recovery runs in the client. Each detached job
therefore has its own client process, the supervisor. Other commands communicate with it only through the
files of its `JobStatusFile`.
"""
