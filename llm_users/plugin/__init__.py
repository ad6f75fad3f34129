"""Everything that touches Locust.

Importing Locust monkey-patches the process, so it must be the first import. `users` and `launch` do that.
"""
