"""Loading compiled code and calling it. Nothing here imports the compiler."""
