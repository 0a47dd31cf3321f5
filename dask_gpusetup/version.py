"""This module travels to the scheduler, which compares it with its plugin's."""

__version__ = "0.2.0"
