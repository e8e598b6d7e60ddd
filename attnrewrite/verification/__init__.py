"""`verify`: checks a backend against the plain ops, and a plan against the original model."""
