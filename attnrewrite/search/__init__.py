"""`search`: chooses a span for each head."""
