"""Checks Yali's installation and this machine, then a real allreduce. Status 1 means a problem was found."""
