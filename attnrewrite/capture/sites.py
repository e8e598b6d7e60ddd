"""Places in a model's own source."""

import inspect
import re

from torch.fx import Node


def calling_site() -> str:
    """`file:line:instruction` of the code outside torch and this package that led here."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "attnrewrite"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_lasti}" if frame else ""


def module_path(node: Node) -> str:
    """The module in which an exported node was traced."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = str(paths[-1]).removeprefix("model").lstrip(".") if paths else ""
    return re.sub(r"\.slice\(None, \w+, None\)", "", path)  # Left by `layers[:count]`.
