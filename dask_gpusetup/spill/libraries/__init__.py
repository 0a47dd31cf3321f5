"""One module a library, each with ``device_type_of(cls)``, and their helpers.

One whose arrays can share memory has ``owners`` and ``has_other_users``, for
``references.py``.

They find their library in `sys.modules`: none is imported on the store's behalf.
"""
