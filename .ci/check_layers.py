"""Fails if an #include points up the layers, or if a front end reaches past the public API."""

import re
import sys
from pathlib import Path

# Lowest first. A layer may include itself, those before it and the public headers.
LAYERS = "base sym kernel device runtime graph schedule fuse lower codegen compile kmeans".split()  # noqa: SIM905
FRONT_ENDS = ["include", "python", "cli", "examples"]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def layer_of(path, root):
    """The folder under src/ that holds the file, or None."""
    parts = path.resolve().relative_to(root).parts
    return parts[1] if parts[0] == "src" else None


def violations(root):
    for folder in ["src", *FRONT_ENDS]:
        for path in sorted((root / folder).rglob("*")):
            if path.suffix not in (".c", ".h", ".cuh"):
                continue
            place, own = path.relative_to(root), layer_of(path, root)
            if own and own not in LAYERS:
                yield f"{place}: src/{own} has no place in LAYERS"
                continue
            allowed = LAYERS[: LAYERS.index(own) + 1] if own else []
            for name in INCLUDE.findall(path.read_text()):
                found = [p for p in (path.parent / name, root / "src" / name) if p.is_file()]
                used = layer_of(found[0], root) if found else None
                if used and used not in allowed:
                    yield f"{place}: may not include {name}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parent.parent)) or None)
