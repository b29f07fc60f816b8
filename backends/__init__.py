"""From a program to a callable kernel."""
