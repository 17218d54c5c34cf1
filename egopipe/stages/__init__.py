"""The stages. Each has a folder here, with its step and its command, and a row in `table.py`."""
