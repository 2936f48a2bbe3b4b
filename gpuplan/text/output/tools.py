"""A tool, and the types that its JSON Schema allows. A client's schema may be malformed."""

from collections.abc import Mapping
from itertools import islice, product
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = Mapping[str, Any]
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
MAX_BRANCH_COUNT = 64  # per schema; it bounds the product of nested unions
MAX_VISITED_SCHEMA_COUNT = 256  # per schema; it bounds cyclic and repeated references
COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool = False

    def list_branches(self, schema: Any) -> list[Schema]:
        """Return the alternatives of `schema`, a part of `parameters`: each has one `type` and no combining keyword.

        `const` becomes `enum`. If `schema` has too many alternatives, the result allows every value.
        """
        visited_count = 0

        def expand_schema(schema: Any) -> list[Schema]:
            nonlocal visited_count
            visited_count += 1
            if visited_count > MAX_VISITED_SCHEMA_COUNT:
                raise OverflowError
            schema = schema if isinstance(schema, Mapping) else {}
            conjuncts = [expand_schema(part) for part in get_list(schema, "allOf")]
            if isinstance(reference := schema.get("$ref"), str):
                conjuncts.append(expand_schema(self._resolve_reference(reference)))
            for keyword in ("anyOf", "oneOf"):
                if options := get_list(schema, keyword):
                    conjuncts.append([branch for option in options for branch in expand_schema(option)])
            branches = _split_by_type(schema)
            for conjunct in conjuncts:
                intersections = (_intersect_branches(*pair) for pair in product(branches, conjunct))
                branches = list(islice(filter(None, intersections), MAX_BRANCH_COUNT + 1))
                if len(branches) > MAX_BRANCH_COUNT:
                    raise OverflowError
            return branches

        try:
            return expand_schema(schema)
        except OverflowError:
            return _split_by_type({})

    def get_argument_types(self, key: str) -> set[str]:
        """Return the JSON types that the argument `key` may have."""
        objects = [branch for branch in self.list_branches(self.parameters) if branch["type"] == "object"]
        schemas = [properties[key] for branch in objects if key in (properties := get_properties(branch))]
        schemas = schemas or [branch.get("additionalProperties") for branch in objects]
        return {branch["type"] for schema in schemas for branch in self.list_branches(schema)}

    def list_argument_keys(self) -> list[str]:
        return [key for branch in self.list_branches(self.parameters) for key in get_properties(branch)]

    def _resolve_reference(self, reference: str) -> Any:
        """Return the schema at a JSON Pointer such as `#/$defs/name`, or None."""
        document, _, pointer = reference.partition("#")
        target: Any = None if document else self.parameters
        for part in unquote(pointer).split("/")[1:]:
            children = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
            target = children.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
        return target


def get_list(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def get_properties(schema: Schema) -> Schema:
    return value if isinstance(value := schema.get("properties"), Mapping) else {}


def _split_by_type(schema: Schema) -> list[Schema]:
    keywords = {key: value for key, value in schema.items() if key not in (*COMBINING_KEYWORDS, "const", "nullable")}
    declared_types = get_list(schema, "type") or [schema.get("type")]
    types = [name for name in JSON_TYPES.values() if name in declared_types] or list(JSON_TYPES.values())
    if schema.get("nullable") is True:  # OpenAPI's spelling
        types = list(dict.fromkeys([*types, "null"]))
    if not (values := [schema["const"]] if "const" in schema else get_list(schema, "enum")):
        keywords.pop("enum", None)
        return [{**keywords, "type": name} for name in types]
    values_by_type = {name: [value for value in values if has_json_type(value, name)] for name in types}
    return [{**keywords, "type": name, "enum": values} for name, values in values_by_type.items() if values]


def has_json_type(value: Any, type_name: str) -> bool:
    return JSON_TYPES.get(type(value)) == type_name or (type(value) is int and type_name == "number")


def _intersect_branches(left: Schema, right: Schema) -> Schema | None:
    """Return the branch that combines the keywords of both, or None if no value satisfies both."""
    types = {left["type"], right["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return None
    branch = {**right, **left, "type": min(types)}
    if branch["type"] == "object":
        branch["properties"] = {**get_properties(right), **get_properties(left)}
        branch["required"] = [*get_list(left, "required"), *get_list(right, "required")]
    if "enum" in left and "enum" in right:
        branch["enum"] = [value for value in left["enum"] if value in right["enum"]]
    return None if branch.get("enum") == [] else branch
