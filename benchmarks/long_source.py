"""Joins the Python files of installed packages into one long document each, for tests of far context.

python benchmarks/long_source.py FOLDER [PACKAGE ...]
"""

import importlib.util
import sys
from pathlib import Path

# gptjax's own dependencies, so `uv.lock` fixes their text. None is in the default corpus.
PACKAGES = """jax flax optax orbax.checkpoint numpy pygments matplotlib pydantic tensorboard fsspec psutil jinja2
rich PIL fontTools huggingface_hub werkzeug markdown pyparsing treescope""".split()  # noqa: SIM905
CHARACTERS = 300_000


def joined(package):
    folder = Path(importlib.util.find_spec(package).submodule_search_locations[0])
    files = (path for path in sorted(folder.rglob("*.py")) if "test" not in str(path.relative_to(folder)))
    return "".join(path.read_text("utf-8") for path in files)[:CHARACTERS]


if __name__ == "__main__":
    (out := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for package in sys.argv[2:] or PACKAGES:
        (out / f"{package}.txt").write_text(joined(package), "utf-8")
