"""`bench`: times a compiled model beside its peers."""
