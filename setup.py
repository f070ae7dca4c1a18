"""Finds the packages, and builds the native parts. Everything else is in pyproject.toml.

The Cython modules are built if Python's headers are present. Without them, nothing in the wheel
depends on a version of Python, and it is tagged so. PACKCALL_BUILD=ctypes asks for such a wheel.
"""

import hashlib
import os
import shutil
import sys
import sysconfig
import zipfile
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

MACOS = sysconfig.get_platform().startswith("macosx")  # The target, if this is a cross-build.
ORIGIN = "@loader_path" if MACOS else "$ORIGIN"
CFLAGS = ["-std=gnu11", "-O2", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden", "-D_GNU_SOURCE"]
HEADERS = sorted(glob("ffi/**/*.h", recursive=True))
MODEL_CORE = "runtime/_model/core"  # Each model format's library is compiled with it.
COMPILED = "ffi/**/*.[ch]", "ffi/*.pxd", "ffi/*.pyx", "rpc/_calls/*.pxd", "runtime/**/*.[ch]"
NATIVE_SOURCES = [name for pattern in COMPILED for name in sorted(glob(pattern, recursive=True))]
CHANNEL = "rpc/_calls/_channel.py"  # This is both compiled and installed as it is.
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "auto_pickle": False}
STAMP = "ffi/lib/native_sources.py"


def files(folders, pattern):
    return [file for folder in folders for file in sorted(glob(f"{folder}/{pattern}"))]


class Library(Extension):
    """A plain shared library in packcall/ffi/lib, named libNAME.so."""

    def __init__(self, name, folders, libraries, cflags=()):
        file = f"lib{name}.so"
        own_name = f"-Wl,-install_name,@rpath/{file}" if MACOS else f"-Wl,-soname,{file}"
        super().__init__(
            f"packcall.ffi.lib.lib{name}",
            files(folders, "*.c"),
            depends=HEADERS + files(folders, "*.h"),
            include_dirs=["ffi/include", *folders],
            libraries=libraries,
            extra_compile_args=[*CFLAGS, *cflags],
            extra_link_args=[own_name, f"-Wl,-rpath,{ORIGIN}", "-pthread"],
        )


LIBRARIES = [  # Each comes after those that it links to.
    Library("packcall", ["ffi/core"], ["dl"]),
    Library("packcall_python", ["ffi/bridge"], ["packcall"], ["-fexceptions"]),
    Library("packcall_tflite", ["runtime/tflite/core", MODEL_CORE], ["packcall", "dl"]),
    Library("packcall_measure", ["runtime/_measure/core"], ["packcall", "m"]),
    Library("packcall_onnx", ["runtime/onnx/core", MODEL_CORE], ["packcall", "dl"]),
    Library("packcall_relax", ["runtime/tvm/core", MODEL_CORE], ["packcall", "dl"]),
    Library("packcall_tvm", ["ffi/tvm"], ["packcall", "dl"]),
]


def packages():
    """`api` is the package itself, and the other layers are installed inside it."""
    layers = ["ffi", "runtime", "rpc", "cli"]
    inside = [*layers, *find_packages("api")]
    inside += [f"{layer}.{name}" for layer in layers for name in find_packages(layer, ["_start"])]
    return ["_packcall_start", "packcall", *(f"packcall.{name}" for name in inside)]


def cython_modules():
    wanted = os.environ.get("PACKCALL_BUILD") or "auto"
    if wanted not in ("auto", "ctypes"):
        sys.exit(f"PACKCALL_BUILD must be auto or ctypes, not {wanted!r}")
    if wanted == "ctypes" or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return []

    import numpy

    cflags = [flag for flag in CFLAGS if flag != "-D_GNU_SOURCE"]
    binding = Extension(
        "packcall.ffi._cython_binding",
        ["ffi/_cython_binding.pyx"],
        depends=[*HEADERS, "ffi/_core.pxd"],
        include_dirs=["ffi", "ffi/include", numpy.get_include()],
        libraries=["packcall_python", "packcall"],
        extra_compile_args=cflags,
        extra_link_args=[f"-Wl,-rpath,{ORIGIN}/lib"],
    )
    # It has a folder of its own, so that its source is imported when the binding is ctypes.
    channel = Extension(
        "packcall.rpc._calls.compiled._channel",
        [CHANNEL],
        depends=files(["rpc/_calls"], "*.pxd"),
        extra_compile_args=cflags,
    )
    return [binding, channel]


class BuildNative(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = None
        self.library_dirs.insert(0, os.path.join(self.build_lib, "packcall", "ffi", "lib"))

    def get_ext_filename(self, fullname):
        if fullname.rpartition(".")[2].startswith("lib"):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self):
        # Python's own link command may name this machine's folders, which a wheel must not.
        linker = [word for word in self.compiler.linker_so if not word.startswith("-Wl,-rpath")]
        for extension in self.extensions:
            is_library = isinstance(extension, Library)
            self.compiler.linker_so = [
                "-dynamiclib" if word == "-bundle" and is_library else word for word in linker
            ]
            self.build_extension(extension if is_library else self.translate(extension))
        self.stamp()

    def stamp(self):
        """Record what was compiled in a .py file, since a build is named by a digest of those."""
        digest = hashlib.sha256()
        for name in *NATIVE_SOURCES, CHANNEL:
            digest.update(b"%s\0%s\0" % (name.encode(), Path(name).read_bytes()))
        text = f"# setup.py compiled sources whose SHA-256 is\n# {digest.hexdigest()}\n"
        Path(self.build_lib, "packcall", STAMP).write_text(text)

    def translate(self, extension):
        from Cython.Compiler.Main import compile_single
        from Cython.Compiler.Options import CompilationOptions, default_options

        source, name = extension.sources[0], extension.name.replace(".compiled", "")
        output = Path(self.build_temp, *name.split(".")).with_suffix(".c")
        output.parent.mkdir(parents=True, exist_ok=True)
        for types in Path(source).parent.glob("*.pxd"):  # Cython finds them by module name.
            shutil.copyfile(types, output.with_name(types.name))
        options = CompilationOptions(
            default_options,
            output_file=str(output),
            include_path=["ffi", self.build_temp],
            compiler_directives=DIRECTIVES,
        )
        if compile_single(source, options, name).num_errors:
            sys.exit(f"Cython could not translate {source}")
        extension.sources = [str(output)]
        return extension

    def copy_extensions_to_source(self):
        for folder in "ffi/lib", "rpc/_calls/compiled":
            Path(folder).mkdir(exist_ok=True)
        Path("ffi/lib/.gitignore").write_text("*\n")
        shutil.copyfile(Path(self.build_lib, "packcall", STAMP), STAMP)
        super().copy_extensions_to_source()


class BuildPython(build_py):
    """Also packs the sources that are not installed, so that `deploy` can build for any board."""

    def run(self):
        super().run()
        if self.editable_mode:
            return
        names = ["LICENSE", "README.md", "pyproject.toml", "setup.py", "tools/wheels"]
        names += NATIVE_SOURCES
        with zipfile.ZipFile(Path(self.build_lib, "packcall/_deploy/sources.zip"), "w") as archive:
            for name in names:  # A ZipInfo has a fixed date, so equal sources give equal archives.
                content = Path(name).read_bytes()
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


class BuildWheel(bdist_wheel):
    def get_tag(self):
        python, abi, platform = super().get_tag()
        portable = all(isinstance(each, Library) for each in self.distribution.ext_modules)
        return ("py3", "none", platform) if portable else (python, abi, platform)


setup(
    packages=packages(),
    ext_modules=LIBRARIES + cython_modules(),
    cmdclass={"build_py": BuildPython, "build_ext": BuildNative, "bdist_wheel": BuildWheel},
)
