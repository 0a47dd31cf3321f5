"""Check whether new workers could start on this host now, with the given settings.

No check claims a GPU. The modules of ``--pre-import`` are not imported, and other
packages' pieces are planned but not applied.
"""
