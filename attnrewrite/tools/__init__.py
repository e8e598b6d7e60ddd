"""Import paths of the first release, which keep working."""
