"""`chat`: a conversation that reuses its cache."""
