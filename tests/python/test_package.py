"""What the built package holds, and what it needs of the system."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

import warpfuse
from processes import run_python
from warpfuse import _native

# Every Linux system has these. A build without pip also links the system's PCRE2.
SYSTEM_LIBRARIES = r"(ld-linux.*|lib(c|dl|gcc_s|m|pcre2-8|pthread|rt|stdc\+\+))\.so\.\d+"
# Of pybind11's metaclass, its stand-in for a missing constructor, and a slot named from 3.12 on.
PYBIND11_FINDINGS = r"metaclass differs$|__init__ .* \*args parameter|__buffer__ is not present at"
# Reading the package's Python and NumPy's stubs would take most of the comparison's time.
ONLY_THE_STUB = """
[mypy]
follow_imports = skip
[mypy-numpy.*]
follow_imports_for_stubs = true
"""


def inspect(binary, *options):
    return subprocess.check_output(["readelf", "--wide", *options, binary], text=True)


def test_the_package_is_typed():
    folder = Path(warpfuse.__file__).parent
    assert (folder / "py.typed").is_file()
    assert (folder / "_native.pyi").is_file()


def test_the_stub_describes_the_native_module(tmp_path):
    (tmp_path / "mypy.ini").write_text(ONLY_THE_STUB)
    flags = ["--concise", "--mypy-config-file", "mypy.ini"]
    command = [sys.executable, "-m", "mypy.stubtest", "warpfuse._native", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    findings = done.stdout.splitlines()
    assert findings, done.stderr  # pybind11's own show that the comparison ran
    assert [line for line in findings if not re.search(PYBIND11_FINDINGS, line)] == []


def test_importing_leaves_the_slow_libraries_for_later():
    loaded = set(run_python("import sys, warpfuse; print(*sys.modules)").split())
    assert not loaded & {"huggingface_hub", "ml_dtypes", "numpy", "safetensors", "tqdm"}


def test_pip_puts_the_one_copy_of_the_executable_beside_the_command(cli):
    site = str(Path(warpfuse.__file__).parents[1])
    installed = list(importlib.metadata.distributions(name="warpfuse", path=[site]))
    if not installed:
        pytest.skip("needs the package as pip installs it")
    copies = [file.locate().resolve() for file in installed[0].files if file.name == cli.name]
    assert copies == [cli.resolve()]
    assert cli.with_name("warpfuse").exists()
    assert cli.read_bytes().startswith(b"\x7fELF")
    assert subprocess.check_output([cli, "--version"], env={}, text=True).split() == [
        "warpfuse",
        installed[0].version,
    ]


def test_the_binaries_need_no_cuda_library(cli):
    for binary in (_native.__file__, cli):
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", inspect(binary, "--dynamic"))
        assert "libc.so.6" in needed
        assert [name for name in needed if not re.fullmatch(SYSTEM_LIBRARIES, name)] == []


def test_the_module_keeps_its_cuda_runtime_and_pcre2_to_itself():
    defined = re.findall(r"DEFAULT +\d+ (\S+)", inspect(_native.__file__, "--dyn-syms"))
    assert "PyInit__native" in defined
    assert [name for name in defined if re.match("_*cuda|_*pcre2", name)] == []


@pytest.mark.parametrize("imports", ["torch, warpfuse", "warpfuse, torch"])
def test_the_engine_works_beside_torch(gpt2_folder, imports):
    source = (
        f"import sys, {imports}; engine = warpfuse.InferenceEngine(sys.argv[1]); "
        "print(torch.from_numpy(engine.logits(torch.tensor([16, 11, 362, 11])))[-1].argmax())"
    )
    output = run_python(source, gpt2_folder)
    assert output == "tensor(513)\n"  # "1, 2," is followed by " 3"
