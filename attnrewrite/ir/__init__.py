"""The intermediate representation: our ops, their specs, and tools to read and edit graphs of them."""
