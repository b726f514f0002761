//! Programs that were built for MPICH, with conda-forge's package and with Debian's, and that run on rmpi.

use crate::c::{CALLGRIND, MAKE_LARGE_H, PROGRAMS, names, with_prefix};
use crate::harness::{BIN, Finished, ROOT, Rig, run};

/// Runs `line` with the installed rmpirun, with `$T` as the folder of these tests, and `build` as MPICH's C compiler.
fn installed(line: &str) -> Finished {
    with_prefix(&format!(
        r#"PATH=$P/bin:$PATH T=$ROOT/tests/mpich
        build() {{ cc -w -I. -I$M/include "$@" -L$M/lib -Wl,--disable-new-dtags,-rpath,$M/lib -lmpi -lm; }}
        {line}"#
    ))
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn the_c_tests_pass() {
    for program in PROGRAMS {
        let job = installed(&format!(
            "{MAKE_LARGE_H}; build $C/{program} -o t && rmpirun -n 5 --report ./t"
        ));
        job.exited(0, &["MPICH"]);
    }
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn threads_work() {
    installed("build $C/threads.c -o t && rmpirun -n 3 ./t multiple 100").succeeded();
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn what_only_mpich_has_works() {
    installed("build $T/differences.c -o t && rmpirun -n 2 ./t").succeeded();
    installed("mpicxx.mpich $T/bindings.cpp -o t && rmpirun -n 2 ./t").printed(&["2 1 1"; 2]);
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn each_constant_has_the_value_in_mpichs_header() {
    let table = std::fs::read_to_string(ROOT.join("crates/mpich/constants.txt")).unwrap();
    let constants = table.lines().filter(|line| line.starts_with("MPI"));
    let mut listed: Vec<_> = constants.filter_map(|it| it.split_once(' ')).collect();
    listed.extend([
        ("sizeof(MPI_Status)", "20"),
        ("offsetof(MPI_Status, MPI_SOURCE)", "8"),
        ("offsetof(MPI_Status, MPI_TAG)", "12"),
        ("offsetof(MPI_Status, MPI_ERROR)", "16"),
        ("sizeof(MPI_F08_status)", "20"),
        ("sizeof(MPI_Comm)", "4"),
        ("sizeof(MPI_File)", "8"),
        ("MPI_STATUS_IGNORE", "1"),
        ("MPI_STATUSES_IGNORE", "1"),
    ]);
    let check = |(name, value): &(&str, &str)| {
        format!("if ((int)(long)({name}) != (int){value}) puts(\"{name}\");\n")
    };
    let checks: String = listed.iter().map(check).collect();
    installed(&format!(
        "cat >t.c <<'END'\n#include <mpi.h>\n#include <stddef.h>\n#include <stdio.h>\n\
         int main(void) {{ {checks} }}\nEND\nbuild t.c && ./a.out"
    ))
    .printed(&[]);

    // Of the others, these differ and need no translation: limits that rmpi stays within, and what is unsupported.
    let differing = names(
        r#"words() { grep -ow 'MPI_[A-Z0-9_]*' $1 | /usr/bin/sort -u; }
        { echo '#include <mpi.h>
        int main() {'
          comm -12 <(words $P/include/mpi.h) <(words $M/include/mpi.h) | grep -vxE 'MPI_(SOURCE|TAG|ERROR|ABI_\w*|T_\w*|\w*_FN\w*)' |
            sed 's/.*/__builtin_printf("& %ld\\n", (long)&);/'
          echo '}'; } >t.c
        cc -w -I$P/include t.c && ./a.out >ours && cc -w -I$M/include t.c -L$M/lib -Wl,-rpath,$M/lib -lmpi && ./a.out >theirs &&
        comm -23 ours theirs | cut -d' ' -f1"#,
    );
    let is_listed = |name: &&String| listed.iter().any(|it| it.0 == *name);
    let unlisted: Vec<_> = differing.iter().filter(|it| !is_listed(it)).collect();
    let harmless = "MPI_BSEND_OVERHEAD MPI_C_COMPLEX MPI_F_ERROR MPI_F_SOURCE MPI_F_STATUS_SIZE MPI_F_TAG MPI_LONG_LONG_INT \
        MPI_MAX_INFO_KEY MPI_MAX_PORT_NAME MPI_MAX_PROCESSOR_NAME MPI_MAX_PSET_NAME_LEN MPI_MAX_STRINGTAG_LEN MPI_UNWEIGHTED MPI_WEIGHTS_EMPTY";
    assert_eq!(unlisted, harmless.split(' ').collect::<Vec<_>>());
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn it_has_mpichs_functions_and_all_that_its_bindings_need() {
    let symbols = "nm -D --format=just-symbols";
    let ours = names(&format!("{symbols} --defined-only $P/lib/libmpi.so.12"));
    let wanted = names(&format!(
        r"{symbols} --defined-only $M/lib/libmpi.so.12 | grep '^P\?MPI_' &&
        {symbols} -u $M/lib/libmpi{{fort,cxx}}.so.12 /usr/lib/*/libmpich{{fort,cxx}}.so.12 | grep '^P\?MPI'"
    ));
    let missing: Vec<_> = wanted.difference(&ours).collect();
    assert!(missing.is_empty() && wanted.len() > 1300, "{missing:?}");
}

#[test]
#[ignore = "needs gfortran and MPICH, which tests/run installs"]
fn fortran_runs_in_three_styles() {
    for compiler in [
        "mpifort.mpich",
        "MPICH_FC=$RMPI_TEST_GFORTRAN $M/bin/mpifort -Wl,-rpath,$M/lib",
    ] {
        for style in ["MPIF_H", "USE_MPI", "USE_MPI_F08"] {
            installed(&format!(
                "{compiler} -w -ffree-line-length-none -fallow-argument-mismatch -D{style} $T/styles.F90 && rmpirun -n 3 ./a.out"
            ))
            .printed(&["rmpi"]);
        }
    }
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn the_library_is_found_however_a_program_is_started() {
    let job = |line: &str| {
        installed(&format!(
            "build $ROOT/tests/joining/size.c -o size && {line}"
        ))
    };
    for command in [
        "./size",
        "sh -c './size; true'",
        "env LD_LIBRARY_PATH=$M/lib ./size",
    ] {
        job(&format!("rmpirun -n 2 {command}")).printed(&["size 2"; 2]);
    }
    job("mpicc.mpich $ROOT/tests/joining/size.c && rmpirun -n 2 ./a.out").printed(&["size 2"; 2]);
    job("LD_AUDIT=$P/lib/librmpi_audit.so $M/bin/mpiexec -n 2 ./size").printed(&["size 2"; 2]);
    let late = "import ctypes; l = ctypes.CDLL(\"'$M'/lib/libmpi.so\"); l.MPI_Init(None, None); l.MPI_Finalize()";
    job(&format!("rmpirun -n 2 --report python3 -c '{late}'")).exited(0, &["MPICH"]);
    job("rmpirun -n 1 env -u LD_AUDIT ldd ./size | grep $M/lib/libmpi").succeeded();
}

#[test]
#[ignore = "needs jemalloc and Valgrind, which tests/run installs"]
fn other_programs_are_not_affected() {
    let size = "$ROOT/tests/joining/size.c";
    for line in [
        format!("mpicc {size} && rmpirun -n 2 env LD_PRELOAD=libjemalloc.so.2 ./a.out"),
        format!("mpicc {size} -fsanitize=thread && rmpirun -n 2 setarch -R ./a.out"),
        format!("mpicc {size} -fsanitize=address && rmpirun -n 2 setarch -R ./a.out"),
        format!(
            "mpicc {size} && rmpirun -n 2 valgrind -q --error-exitcode=9 --undef-value-errors=no ./a.out"
        ),
    ] {
        installed(&line).printed(&["size 2"; 2]);
    }
    let job = installed("GLIBC_TUNABLES=a.b=1 rmpirun -n 1 rmpirun -n 1 printenv GLIBC_TUNABLES");
    job.printed(&["glibc.rtld.optional_static_tls=65536:a.b=1"]);
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn profilers_and_call_sites_see_the_program() {
    installed("build $C/point.c $C/profiler.c && rmpirun -n 4 ./a.out").exited(0, &["sends: "]);
    installed("build $C/mistakes.c -o app && rmpirun -n 2 ./app deadlock")
        .failed(1, &["MPI_Recv from rank 1, tag 7", " app+0x"]);
}

#[test]
#[ignore = "needs MPICH and Valgrind, which tests/run installs"]
fn the_translation_costs_at_most_a_quarter() {
    let [standard, translated] = ["mpicc", "build"].map(|compiler| {
        installed(&format!(
            "{compiler} -fno-inline -O2 $T/pingpong.c && \
             rmpirun -n 1 {CALLGRIND} --toggle-collect=pingpong --callgrind-out-file=counts ./a.out && sed -n 's/^totals: //p' counts"
        ))
        .number()
    });
    assert!(
        standard < translated && 4 * translated <= 5 * standard,
        "{standard}, {translated}"
    );
}

#[test]
#[ignore = "needs PyPI and the guests of tests/run"]
fn the_wheel_runs_mpi4pys_wheel_and_its_pools() {
    // The guests see this folder, and would not notice a change in a file that they have read.
    let folder = tempfile::tempdir_in(&*BIN).unwrap();
    let venv = folder.path().display();
    with_prefix(&format!(
        "/usr/bin/python3 -m venv {venv} && cp $ROOT/tests/mpich/pool.py {venv} &&
        {venv}/bin/pip -q install --only-binary :all: 'mpi4py>=4.1,<5' $(RMPI_BUILD_DIR=$BIN $ROOT/crates/abi/packaging/wheel dist)"
    ))
    .succeeded();
    let job = |options: &str, arguments: &str| {
        format!("cd {venv} && bin/mpiexec {options} bin/python {arguments}")
    };
    for arguments in ["-m mpi4py.futures pool.py", "pool.py comm"] {
        run(&job("-n 3", arguments)).printed(&["5050"]);
    }
    run(&format!(
        "{venv}/bin/python -c 'from mpi4py import MPI; print(MPI.Get_library_version()[:4])'"
    ))
    .printed(&["rmpi"]);
    run(&job(
        "-n 1",
        r#"-c 'from mpi4py import MPI; MPI.COMM_SELF.Spawn("true")'"#,
    ))
    .exited(1, &["python -m mpi4py.futures"]);
    Rig::guests()
        .run(&job("-H node1,node2 --transport verbs", "pool.py comm"))
        .printed(&["5050"]);
}

#[test]
#[ignore = "needs Environment Modules, which tests/run installs"]
fn the_module_file_gives_the_programs() {
    with_prefix(
        ". /usr/share/modules/init/bash && module use $P/share/modulefiles && module load rmpi && test $(which mpicc) = $P/bin/mpicc",
    )
    .succeeded();
}
