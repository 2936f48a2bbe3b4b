"""Parses sizes such as 4GB."""

import re

from specs.support.errors import UserError


def parse_bytes(size: int | str, setting_name: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise UserError(f"invalid {setting_name} {size!r}; expected a size such as 4GB, 500MB or 2GiB")
    number, prefix, binary_suffix = match.groups()
    return int(float(number) * (1024 if binary_suffix else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))
