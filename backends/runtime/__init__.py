"""What a kernel needs in order to be called."""
