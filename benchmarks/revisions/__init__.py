"""Time this checkout's kernels against those of another revision, in the same run.

Each revision has a process, a service and a database of its own, and tunes for itself. The two
then take turns at the GPU, on the same seeded operands. Only released calls are used.
"""
