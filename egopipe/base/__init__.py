"""Shared basics: errors, the console, files, hashes, the machine and child processes."""
