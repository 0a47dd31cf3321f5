"""One module a library, each with ``device_type_of(cls)``.

One that has an allocator also has ``usage(large)``, which is given the size of a large
value and returns None while the allocator is not in use, and ``release_cache()`` if it
can give memory back. Both are about the GPU that `driver.current_ordinal` names.

One whose arrays can share memory has ``owners`` and ``has_other_users``, for
``references.py``.

They find their library in `sys.modules`: none is imported on the store's behalf.
"""
