"""Checks Yali's installation and this machine, then times a checked allreduce. Status 1 means a problem was found."""
