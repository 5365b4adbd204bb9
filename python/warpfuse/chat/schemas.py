"""What a JSON schema says of a value, for the formats whose arguments are not JSON."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}

# The keywords that constrain values of one type.
_KEYWORDS = {
    "string": "minLength maxLength pattern format",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "array": "items prefixItems minItems maxItems uniqueItems contains unevaluatedItems",
    "object": "properties required additionalProperties patternProperties propertyNames "
    "minProperties maxProperties dependentRequired dependentSchemas unevaluatedProperties",
}
_GENERAL = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"}


def keywords(schema: Schema) -> set[str]:
    """Those that constrain a value of its type, unlike a title or a default."""
    kind = "number" if schema.get("type") == "integer" else schema.get("type")
    own = _KEYWORDS.get(kind, "") if isinstance(kind, str) else " ".join(_KEYWORDS.values())
    return schema.keys() & {*_GENERAL, *own.split()}


def branches(schema: Any, root: Schema) -> list[Any]:
    """Schemas of which a value matches any, with references followed and one type each."""
    found: list[Any] = []
    waiting, followed = [schema], set()
    while waiting:
        each = waiting.pop()
        own = keywords(each) if isinstance(each, dict) else set()
        if own == {"$ref"} and (target := _resolve(str(each["$ref"]), root)) is not None:
            if each["$ref"] not in followed:
                followed.add(each["$ref"])
                waiting.append(target)
        elif own == {"anyOf"} and isinstance(each["anyOf"], list):
            waiting += reversed(each["anyOf"])
        elif "type" in own and isinstance(each["type"], list) and not own & {"enum", "const"}:
            found += [{**each, "type": kind} for kind in each["type"]]
        else:
            found.append({} if each is True else each)
    return found


def constants(schema: Any) -> list[Any]:
    """All its values, if it is no more than a list of them."""
    own = keywords(schema) - {"type"} if isinstance(schema, dict) else set()
    values = [schema["const"]] if own == {"const"} else schema["enum"] if own == {"enum"} else None
    if not isinstance(values, list):
        return []
    allowed = _named_types(schema.get("type"))
    return [value for value in values if not allowed or type(value) in allowed]


def is_plain(schema: object, kind: str, *allowed: str) -> bool:
    """Whether it has this type, and no keywords but these."""
    if not isinstance(schema, dict) or schema.get("type") != kind:
        return False
    return keywords(schema) <= {"type", *allowed}


def properties(schema: Schema) -> Iterator[tuple[str, Any, bool]]:
    """The name and schema of each, and whether it is required."""
    named, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list):
        raise ValueError("properties must be an object, and required a list")
    for name in dict.fromkeys([*named, *map(str, required)]):
        yield name, named.get(name, schema.get("additionalProperties", True)), name in required


def types_of(schema: object, root: Schema) -> set[type]:
    """The types that it names at all. It may be no valid schema."""
    found: set[type] = set()
    waiting, seen = [schema], set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict) and id(each) not in seen:
            seen.add(id(each))
            found |= _named_types(each.get("type")) or set(map(type, constants(each)))
            waiting.append(_resolve(str(each.get("$ref")), root))
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += each[key] if isinstance(each.get(key), list) else []
    return found


def standalone(schema: Any, root: Schema) -> Any:
    """A part of `root`, with all that it refers to."""
    moved = _moved(schema)
    return schema if moved == schema else {**moved, "$defs": {"root": _moved(root)}}


def _named_types(names: object) -> set[type]:
    listed = names if isinstance(names, list) else [names]
    return {kind for name in listed for kind in TYPES.get(str(name), ())}


def _resolve(path: str, root: Schema) -> Any:
    start, *keys = path.split("/")
    target: Any = root if start == "#" else None
    for key in keys:
        name = key.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target


def _moved(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_moved(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(item) for key, item in schema.items()}
    match schema.get("$ref"):
        case str(target) if target == "#" or target.startswith("#/"):
            moved["$ref"] = "#/$defs/root" + target[1:]
    return moved
