import os
from typing import Any

from spack.package import Executable, Package, depends_on, find_libraries, license, provides, version


class Rmpi(Package):
    """A small, fast MPI runtime with the MPI 5.0 standard ABI, for C and C++."""

    # The archive is made with `git archive`, and lies in the current folder or in a mirror.
    url = f"file://{os.getcwd()}/rmpi-0.1.0.tar.gz"
    manual_download = True

    license("MIT OR Apache-2.0")
    version("0.1.0")

    depends_on("c", type="build")
    depends_on("rust@1.89:", type="build")
    provides("mpi@:5.0")

    sanity_check_is_file = ("lib/libmpi_abi.so.1", "lib/libmpi.so.12", "lib/librmpi_audit.so")

    @property
    def libs(self) -> Any:
        return find_libraries("libmpi_abi", root=self.prefix.lib)

    def install(self, spec: Any, prefix: Any) -> None:
        Executable("crates/abi/install")(prefix)

    def setup_run_environment(self, env: Any) -> None:
        env.set("MPICC", self.prefix.bin.mpicc)
        env.set("MPICXX", self.prefix.bin.mpicxx)

    def setup_dependent_package(self, module: Any, dependent_spec: Any) -> None:
        self.spec.mpicc = self.prefix.bin.mpicc
        self.spec.mpicxx = self.prefix.bin.mpicxx
