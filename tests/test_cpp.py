"""Plain CMake builds and installs the C++ library, which then runs without Python."""

import subprocess
import sys
from pathlib import Path


def test_cpp_library(tmp_path):
    def cmake(*arguments, tool="cmake"):
        command = [sys.executable, "-c", f"import cmake; cmake.{tool}()", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    build, prefix = tmp_path / "build", tmp_path / "prefix"
    options = ["TESTS=ON", "WERROR=ON", "CUDA=OFF", "OPENCL=OFF"]
    cmake(
        *("-S", Path(__file__).parents[1], "-B", build, f"-DPython_EXECUTABLE={sys.executable}"),
        "-DCMAKE_BUILD_TYPE=None",
        *(f"-DTORCHOP_{option}" for option in options),
    )
    cmake("--build", build, "--parallel", 4)
    assert "100% tests passed" in cmake("--test-dir", build, "--output-on-failure", tool="ctest")
    cmake("--install", build, "--prefix", prefix)
    assert {str(path.relative_to(prefix)) for path in prefix.rglob("*.*")} == {
        "include/TorchOpActivity.h",
        "include/TorchOpForce.h",
        "lib/libOpenMMTorchOp.so",
        "lib/plugins/libOpenMMTorchOpReference.so",
    }
