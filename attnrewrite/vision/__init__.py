"""Vision-language models: finding out what images change for the decoder layers."""
