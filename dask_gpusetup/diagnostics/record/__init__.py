"""The record of a job: the needs of each task prefix, and how busy each GPU was.

A task's *peak* is its device inputs plus the most that it had allocated at once, on one
GPU. Inputs count only with `SpillPolicy`, which knows where they are. The context,
other results and idle caches do not count. Coroutines and tasks that run in other
processes are counted, but not measured. Here a task's prefix is called its *name*.
"""
