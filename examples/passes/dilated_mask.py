"""A dilated mask: each query sees its 64 latest keys, and every eighth key before them.

attnrewrite generate MODEL --passes examples/passes/dilated_mask.py --prompt "Hello"
"""

from attnrewrite.passes import MaskMod


def dilated(b, h, q, k):
    return (q - k < 64) | ((q - k) % 8 == 0)


passes = [MaskMod(dilated)]
