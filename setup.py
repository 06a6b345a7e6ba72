"""Builds csrc/ with ninja, including the CUDA kernels wherever nvcc is found. DVLA_CUDA=0 leaves them out."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE_DIRECTORY = Path(__file__).resolve().parent / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))
PLATFORM_FLAGS = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-fopenmp"]

# Without fused multiply-adds (-ffp-contract and --fmad), the rendering ops equal their references bit for bit.
CXX_FLAGS = ["-O3", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math"]
NVCC_FLAGS = [
    "-O3",
    "-std=c++17",
    "--fmad=false",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_89,code=sm_89",
    "-gencode=arch=compute_90,code=sm_90",
    "-gencode=arch=compute_75,code=compute_75",  # PTX, for every other GPU
]


def find_nvcc() -> str | None:
    """Returns the path of the CUDA compiler, or None to build without CUDA."""
    if os.environ.get("DVLA_CUDA") == "0":
        return None
    directories = [*os.get_exec_path(), "/usr/local/cuda/bin"]
    if "CUDA_HOME" in os.environ:
        directories.insert(0, f"{os.environ['CUDA_HOME']}/bin")
    return shutil.which("nvcc", path=os.pathsep.join(directories))


def write_ninja_file(path: Path, library_path: Path, nvcc: str | None) -> None:
    """Writes to `path` the steps that compile csrc/ and link it as `library_path`."""
    include_flags = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    cxx_command = [*CXX, *CXX_FLAGS, *PLATFORM_FLAGS, *include_flags]
    if nvcc:
        cxx_command.append("-DDVLA_CUDA")
        compilers = {"module.cpp": cxx_command, "cpu.cpp": cxx_command, "cuda.cu": [nvcc, *NVCC_FLAGS]}
        linker = [nvcc, "--cudart=static", "-Xcompiler=-fopenmp"]
    else:
        compilers = {"module.cpp": cxx_command, "cpu.cpp": cxx_command}
        linker = [*CXX, *PLATFORM_FLAGS]

    with path.open("w") as file:
        writer = ninja.Writer(file, width=sys.maxsize)
        writer.rule("run", "$command_line")

        def add_step(output: str, inputs: list[str], command: list[str]) -> None:
            command_line = shlex.join([*command, "-o", output])
            writer.build(output, "run", inputs, variables={"command_line": ninja.escape(command_line)})

        for filename, compiler in compilers.items():
            source = str(SOURCE_DIRECTORY / filename)
            add_step(f"{filename}.o", [source, str(SOURCE_DIRECTORY / "ops.h")], [*compiler, "-c", source])
        object_files = [f"{filename}.o" for filename in compilers]
        add_step(str(library_path), object_files, [*linker, "-shared", *object_files])


class NinjaBuild(build_ext):
    """Replaces setuptools' compiler driver, which cannot run nvcc."""

    def build_extension(self, ext: Extension) -> None:
        build_directory = Path(self.build_temp)
        build_directory.mkdir(parents=True, exist_ok=True)
        library_path = Path(self.get_ext_fullpath(ext.name)).resolve()
        write_ninja_file(build_directory / "build.ninja", library_path, find_nvcc())
        ninja_path = shutil.which("ninja") or Path(ninja.BIN_DIR) / "ninja"
        if subprocess.run([ninja_path, "-C", build_directory]).returncode:
            sys.exit("dvla's extension did not build. DVLA_CUDA=0 leaves out CUDA, and CXX=none the whole extension.")


sources = sorted(f"csrc/{path.name}" for path in SOURCE_DIRECTORY.glob("*.c*"))
extension = Extension("dvla_native", sources, depends=["csrc/ops.h"])
setup(
    ext_modules=[extension] if shutil.which(CXX[0]) else [],  # Without a compiler, the PyTorch references run.
    cmdclass={"build_ext": NinjaBuild},
    scripts=["train.py", "eval_sim.py", "run_robot.py"],
)
