"""The GPUs that there are: their chips, and how this machine's are found and opened. It needs no compiler."""
