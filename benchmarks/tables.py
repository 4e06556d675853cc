"""Writing measured tables into the pages under docs/."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish_block(block: str, text: str) -> None:
    """Print `text`, and write it between `<!-- block -->` and `<!-- /block -->` in docs/evidence/."""
    print(text, end="\n\n", flush=True)
    pattern = re.compile(f"(<!-- {block} -->\n).*?(<!-- /{block} -->)", re.DOTALL)
    paths = [path for path in DOCS.glob("evidence/*.md") for _ in pattern.finditer(path.read_text("utf-8"))]
    if len(paths) != 1:
        raise SystemExit(f"docs/evidence/ has {len(paths)} blocks named {block!r}; expected 1.")
    updated = pattern.sub(lambda match: f"{match[1]}{text}\n{match[2]}", paths[0].read_text("utf-8"))
    paths[0].write_text(updated, "utf-8")


def describe_machine() -> str:
    """Describe the hardware and the versions that a timing depends on."""
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "scipy", "scikit-learn", "DoubleML")
    )
    return (
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, {libraries}"
    )


def format_options(design: dict[str, object]) -> str:
    """Format a design as it is typed on the command line."""
    words = []
    for name, value in design.items():
        shown = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f" {shown}"))
    return f"`{' '.join(words)}`"
