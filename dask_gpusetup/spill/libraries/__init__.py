"""A module for each GPU library, with ``device_type_of(cls)``, and its helpers.

If the library's arrays can share memory, the module also has ``owners`` and
``has_other_users``, by which ``references.py`` finds out who else uses that memory.

Each finds its library in `sys.modules`, so that the store never imports one.
"""
