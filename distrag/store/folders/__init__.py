"""The file operations that a store needs, on local and on remote file systems."""
