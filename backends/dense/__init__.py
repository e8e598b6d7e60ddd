"""Attention and mixers on rows of one width, in dense tensors. Gaudi and exports share them."""
