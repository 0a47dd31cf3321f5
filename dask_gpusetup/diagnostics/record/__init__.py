"""The record of a job: what each name of task needed, and how busy each GPU was."""
