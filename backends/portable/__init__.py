"""The portable lowering: standard torch ops that change no input and read no value on the host. Export writes these."""
