"""One module a library, each with ``device_type_of(cls)``.

They find their library in `sys.modules`: none is imported on the store's behalf.
"""
