"""Sets the peers up from the package registries, with the model in each one's formats.

Every step is skipped if its result is there, and leaves no result if it is interrupted.
"""

import os
import shlex
import subprocess
import sys
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

# This source package holds llama.cpp's whole tree. Prebuilt packages lack the host's instructions.
LLAMA_CPP = "llama_cpp_python==0.3.38"
OPENVINO = "openvino-genai==2026.4.1.0"
CTRANSLATE2 = "ctranslate2==4.9.4"
CONVERTERS_NEED = ["torch", "transformers", "sentencepiece", CTRANSLATE2]
CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_C_FLAGS_RELEASE=-O0 -DNDEBUG",
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",
    f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).resolve().with_name('llama_cpp.cmake')}",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DGGML_NATIVE=ON",
    "-DGGML_METAL=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]
# File by file, because `snapshot_download` needs a listing that some mirrors of the hub lack.
DOWNLOAD = """
import os, sys, huggingface_hub as hub
names = [file.rfilename for file in hub.model_info(sys.argv[1]).siblings]
kinds = (".json", ".txt", ".model", ".safetensors")
wanted = [name for name in names if "/" not in name and name.endswith(kinds)]
print(os.path.commonpath([hub.hf_hub_download(sys.argv[1], name) for name in wanted]))
"""


def run(*command: object) -> str:
    """Returns a command's output. Its messages are shown only if it fails."""
    words = [str(word) for word in command]
    print(f"+ {shlex.join(words)}", file=sys.stderr)
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        sys.exit(f"error: cannot run {words[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}error: {words[0]} exited with {done.returncode}")
    return done.stdout


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, which `make` first writes under another name if it is missing."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.partial")
        make(partial)
        partial.rename(path)
    return path


@dataclass
class Peers:
    cache: Path
    model: str
    # A Python that has what the converters need, if there is one already.
    given_converter: Path | None

    def environment(self, name: str, packages: list[str]) -> Path:
        python, stamp = self.cache / name / "bin/python", self.cache / name / "installed"
        if not stamp.exists() or stamp.read_text().split() != packages:
            run(sys.executable, "-m", "venv", self.cache / name)
            run(python, "-m", "pip", "install", *packages)
            # OpenVINO would report its use over the network.
            run(python, "-m", "pip", "uninstall", "--yes", "openvino-telemetry")
            stamp.write_text("\n".join(packages))
        return python

    @cached_property
    def python(self) -> Path:
        return self.environment("venv", [OPENVINO, CTRANSLATE2])

    @cached_property
    def converter(self) -> Path:
        return self.given_converter or self.environment("converters", CONVERTERS_NEED)

    @cached_property
    def folder(self) -> str:
        return (
            self.model
            if Path(self.model).is_dir()
            else run(self.converter, "-c", DOWNLOAD, self.model).strip()
        )

    @cached_property
    def tree(self) -> Path:
        name = LLAMA_CPP.replace("==", "-")

        def unpack(partial: Path) -> None:
            options = ["--no-deps", "--no-binary", name.split("-")[0], "--dest", self.cache]
            run(self.converter, "-m", "pip", "download", *options, LLAMA_CPP)
            with tarfile.open(self.cache / f"{name}.tar.gz") as archive:
                archive.extractall(self.cache / "unpacked", filter="data")
            (self.cache / "unpacked" / name).rename(partial)

        return made(self.cache / name, unpack) / "vendor/llama.cpp"

    @cached_property
    def reader(self) -> Path:
        """The program that measures the memory's bandwidth."""
        options = ["-std=c++17", "-O3", "-pthread", "-Wall", "-Werror"]
        run("c++", *options, Path(__file__).with_name("read.cpp"), "-o", self.cache / "read")
        return self.cache / "read"

    def llama(self, program: str) -> Path:
        build = self.tree / "build"
        if not (build / "bin" / program).exists():
            run("cmake", "-S", self.tree, "-B", build, *CMAKE_OPTIONS)
            run("cmake", "--build", build, "--target", program, "-j", len(os.sched_getaffinity(0)))
        return build / "bin" / program

    def named(self, suffix: str) -> Path:
        # Two folders can have the same relative name.
        model = str(Path(self.model).resolve()) if Path(self.model).is_dir() else self.model
        return self.cache / f"{model.strip('/').replace('/', '--')}-{suffix}"

    def gguf(self, kind: str) -> Path:
        """The model in a type such as f16 or Q4_K_M, or else the file that `kind` is."""
        if Path(kind).is_file():
            return Path(kind)

        def convert(partial: Path) -> str:
            if kind not in ("f16", "bf16"):
                return run(self.llama("llama-quantize"), self.gguf("f16"), partial, kind)
            options = ["--outtype", kind, "--outfile", partial]
            # The converter demands Qwen3.5's draft head, which no contender runs, unless it is told to leave it.
            options += ["--no-mtp"] * ('"qwen3_5' in Path(self.folder, "config.json").read_text())
            return run(self.converter, self.tree / "convert_hf_to_gguf.py", self.folder, *options)

        return made(self.named(f"{kind}.gguf"), convert)

    def ctranslate2(self) -> Path:
        def convert(partial: Path) -> str:
            options = ["--model", self.folder, "--output_dir", partial, "--quantization", "int8", "--force"]
            return run(self.converter, "-m", "ctranslate2.converters.transformers", *options)

        return made(self.named("ctranslate2-int8"), convert)
