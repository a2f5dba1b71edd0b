#!/usr/bin/env python3
"""Follows the README from an empty cache: `serve` with no model named, and then its Python example."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from first_tokens import call
from launch import expect, serving

README = Path(__file__).resolve().parents[2] / "README.md"


def main() -> None:
    example = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[0]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HF_HUB_CACHE"] = cache
        with serving([sys.argv[1]], ["--device", "cpu"], 900, model=None) as url:
            source = example.replace("http://localhost:8000", url)
            reply = subprocess.check_output([sys.executable, "-c", source], text=True)
            print(reply)
            expect("whether the reply has words", bool(re.search(r"\w+ \w+", reply)), True)
            expect("kernels", call(f"{url}/server_info", None, 60)["kernels"], "tuned")
        expect("downloaded weights", len(list(Path(cache).glob("*/snapshots/*/model.safetensors"))), 1)


if __name__ == "__main__":
    main()
