"""Locates the user documentation and extracts its code blocks."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOC_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
