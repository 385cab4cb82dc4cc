"""Compile a CUDA source file to machine code for an H100 with the library in $NVRTC. It needs no GPU."""

import ctypes
import os
import sys
from pathlib import Path


def main(source: Path) -> int:
    library = Path(os.environ["NVRTC"])
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(library))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    options = [b"--gpu-architecture=sm_90", b"--ptxas-options=--warn-on-spills"]
    if "CUDA_PATH" in os.environ:
        options += [f"--include-path={os.environ['CUDA_PATH']}/include{part}".encode() for part in ("", "/cccl")]
    status: int = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    sys.stderr.write(log.value.decode())
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
