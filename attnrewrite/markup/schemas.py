"""What a tool's JSON schema says of a parameter. Arguments between tags do not show their own types."""

from typing import Any

Schema = dict[str, Any]

ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def properties_of(root: Schema) -> Schema:
    return found if isinstance(found := root.get("properties"), dict) else {}


def options_of(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value follows one, with references and plain unions resolved."""
    waiting, seen, options = [schema], set(), []
    while waiting:
        if id(schema := waiting.pop()) in seen:
            continue
        seen.add(id(schema))
        own = {key: x for key, x in schema.items() if key not in ANNOTATIONS} if isinstance(schema, dict) else {}
        match own:
            case {"$ref": str(path)} if len(own) == 1 and path.startswith("#"):
                schema = root
                for key in path.split("/")[1:]:
                    schema = schema.get(key) if isinstance(schema, dict) else None
                waiting.append(schema)
            case {"anyOf": list(members)} if len(own) == 1:
                waiting += members
            case {"type": list(types)}:
                options += [own | {"type": kind} for kind in types]
            case _:
                options.append(own)
    return options


def types_of(schema: Any, root: Schema) -> set[str]:
    """It is empty if a value may have any."""
    types = set()
    for option in options_of(schema, root):
        match option:
            case {"type": str(kind)}:
                types.add("number" if kind == "integer" else kind)
            case {"enum": list(values)}:
                types |= set(map(type_of, values))
            case {"const": value}:
                types.add(type_of(value))
            case _:
                return set()
    return types


def is_any_string(schema: Any, root: Schema) -> bool:
    """Null may be allowed too."""
    options = [option for option in options_of(schema, root) if option != {"type": "null"}]
    return options == [{"type": "string"}]


def listed_strings(schema: Any, root: Schema) -> list[str]:
    """The values, if the schema only lists some plain strings."""
    match options_of(schema, root):
        case [{"enum": list(values), **others}] if others in ({}, {"type": "string"}):
            is_plain = all(isinstance(x, str) and x.isprintable() and "<" not in x for x in values)
            return values if is_plain else []
    return []
