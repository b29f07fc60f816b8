"""The lowering passes, one file each."""
