"""What runs inside the scheduler for worker groups, restrictions and warnings.

It is sent by value to a scheduler without this package, so it imports nothing else of
the package but its guards, and nothing of it inside a function.
"""

#: Of the scheduler plugin.
NAME = "gpusetup-resources"
