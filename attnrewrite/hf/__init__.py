"""What we ask of transformers before anything is compiled: models, tokenizers, configs and settings."""
