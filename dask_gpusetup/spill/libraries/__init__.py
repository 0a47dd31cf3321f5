"""One module a library, each with ``device_type_of(cls)``.

A module is loaded when the store first meets a value of its library, and finds the
library in `sys.modules`: none of them is ever imported on the store's behalf.
"""
