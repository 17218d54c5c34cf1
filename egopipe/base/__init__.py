"""What every part needs: errors, the console, files, hashes, the machine and child processes."""
