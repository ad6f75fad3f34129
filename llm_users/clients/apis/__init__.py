"""One module for each API. `datatypes/api.py` imports them all, so none may import gevent at its top."""
