//! The C face, installed as a user installs it, beside MPICH's library of the same ABI.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use crate::harness::{BIN, Finished, ROOT, run};

/// Runs `line` with `$P` as the prefix that rmpi is installed under, and `$C` as the folder of the C tests.
fn with_prefix(line: &str) -> Finished {
    static PREFIX: LazyLock<String> = LazyLock::new(|| {
        run("rm -rf $BIN/prefix; RMPI_BUILD_DIR=$BIN $ROOT/crates/abi/install $BIN/prefix")
            .succeeded();
        format!("{}/prefix", BIN.display())
    });
    run(&format!(
        "P='{}' C=$ROOT/tests/c M=$RMPI_TEST_MPICH; {line}",
        *PREFIX
    ))
}

fn functions(text: &str) -> BTreeSet<&str> {
    let words = text
        .split_inclusive(|c: char| !c.is_alphanumeric() && c != '_')
        .filter_map(|word| word.strip_suffix('('));
    words
        .filter(|word| word.starts_with("MPI_") && *word != "MPI_User_function")
        .collect()
}

const PROGRAMS: [&str; 4] = ["point", "collectives", "objects", "errors"];

#[test]
fn the_header_the_library_and_the_tests_have_the_same_functions() {
    let read = |path: String| std::fs::read_to_string(ROOT.join(path)).unwrap();
    let (header, tests) = (
        read("crates/abi/include/mpi.h".into()),
        PROGRAMS
            .map(|name| read(format!("tests/c/{name}.c")))
            .concat(),
    );
    let exported =
        with_prefix("nm -D --defined-only $P/lib/libmpi_abi.so | awk '{print $3 \"(\"}'")
            .succeeded()
            .out;
    assert_eq!(functions(&header), functions(&exported));
    assert_eq!(exported.lines().count(), functions(&exported).len());
    assert_eq!(
        functions(&header),
        functions(&(tests + &read("tests/c/mistakes.c".into()) + &read("tests/c/check.h".into())))
    );
    with_prefix("readelf -d $P/lib/libmpi_abi.so | grep 'soname: .libmpi_abi.so.1'").succeeded();
}

#[test]
fn the_c_tests_pass() {
    for name in PROGRAMS {
        with_prefix(&format!("$P/bin/rmpicc -Wall -Wextra -Werror $C/{name}.c -o t && for n in 4 11; do $P/bin/mpiexec -n $n ./t || exit; done")).succeeded();
    }
}

#[test]
fn c_programs_are_told_why_too() {
    let mistake = |name: &str| {
        with_prefix(&format!(
            "$P/bin/rmpicc $C/mistakes.c -o t && rmpirun -n 2 ./t {name}"
        ))
    };
    assert_eq!(
        mistake("deadlock")
            .failed(1, &["deadlock", "rank 0  MPI_Recv from rank 1, tag 7"])
            .out
            .lines()
            .count(),
        2
    );
    mistake("operation").failed(
        1,
        &["allreduce of 1 i32 with Sum", "allreduce of 1 i32 with Max"],
    );
    mistake("type").failed(1, &["broadcast of 1 i32", "broadcast of 1 f32"]);
    mistake("rank").failed(1, &["rank 1 on ", "MPI_Send: there is no rank 2"]);
    mistake("abort").failed(42, &["rank 1 on ", "called MPI_Abort with status 42"]);
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn one_binary_prints_the_same_on_rmpi_and_on_mpich() {
    for name in PROGRAMS {
        let build = format!(
            "echo '#include <mpi_abi.h>' >mpi.h; cc -I. -I$M/include $C/{name}.c -L$P/lib -lmpi_abi -o t"
        );
        let ours = with_prefix(&format!(
            "{build} && LD_LIBRARY_PATH=$P/lib rmpirun -n 4 ./t"
        ))
        .succeeded()
        .out;
        let theirs = with_prefix(&format!(
            "{build} && LD_LIBRARY_PATH=$M/lib UCX_TLS=sm,self $M/bin/mpiexec -n 4 ./t"
        ))
        .succeeded()
        .out;
        assert!(ours.lines().count() > 20);
        ours.lines()
            .zip(theirs.lines())
            .for_each(|(ours, theirs)| assert_eq!(ours, theirs));
        assert_eq!(ours.len(), theirs.len());
    }
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn the_header_agrees_with_mpichs() {
    let header = std::fs::read_to_string(ROOT.join("crates/abi/include/mpi.h")).unwrap();
    let names = header
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("MPI_") && *word == word.to_uppercase());
    let fields = ["MPI_SOURCE", "MPI_TAG", "MPI_ERROR"];
    let mut values: Vec<String> = names
        .map(|name| {
            if fields.contains(&name) {
                format!("offsetof(MPI_Status, {name})")
            } else {
                name.into()
            }
        })
        .collect();
    values.extend(
        ["Status", "Aint", "Offset", "Count", "Comm", "Request"]
            .map(|name| format!("sizeof(MPI_{name})")),
    );
    let prints: String = values
        .iter()
        .map(|value| format!("printf(\"{value} %ld\\n\", (long){value});\n"))
        .collect();
    let source = format!(
        "cat >t.c <<'END'\n#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {prints} }}\nEND\n"
    );
    let [ours, theirs] = ["$P/include/mpi.h", "$M/include/mpi_abi.h"].map(|header| {
        with_prefix(&format!("{source} cc -include {header} t.c && ./a.out"))
            .succeeded()
            .out
    });
    assert!(ours == theirs && values.len() > 100, "{ours}\n{theirs}");
    // A declaration that differs from MPICH's does not compile after it.
    with_prefix("sed -n '/^int MPI_Init(/,$p' $P/include/mpi.h | grep -v '^[#}]' | cc -fsyntax-only -include $M/include/mpi_abi.h -xc -").succeeded();
}

#[test]
#[ignore = "needs CMake, which tests/run installs"]
fn cmake_finds_it_for_c_and_cxx() {
    let project = "cmake_minimum_required(VERSION 3.10)\nproject(t C CXX)\nfind_package(MPI REQUIRED)\nadd_executable(t t.cpp)\ntarget_link_libraries(t MPI::MPI_CXX)";
    let program = "#include <mpi.h>\n#include <iostream>\nint main() { int n; MPI_Init(0, 0); MPI_Comm_size(MPI_COMM_WORLD, &n); std::cout << n << std::endl; MPI_Finalize(); }";
    let build = "cmake -DMPI_HOME=$P . >&2 && make >&2 && $P/bin/rmpicxx t.cpp";
    with_prefix(&format!(
        "echo '{project}' >CMakeLists.txt; echo '{program}' >t.cpp; {build} && rmpirun -n 2 ./t && ./a.out"
    ))
    .printed(&["2", "2", "1"]);
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn the_comparison_fills_every_cell_and_ends_when_a_job_fails() {
    let compare = |words: &str| {
        with_prefix(&format!(
            "$ROOT/crates/bench/compare --seconds 0 --rounds 1 {words}"
        ))
    };
    // With three ranks no sample is dropped for the distance between the cores.
    let table = compare(
        "-n 3 --sizes 8 40000 --offset 16 --plot p.svg rmpi=$P again=$P && grep -q again p.svg",
    );
    let table = table.succeeded().out;
    let rows: Vec<&str> = table
        .lines()
        .filter(|line| line.starts_with("| "))
        .collect();
    assert_eq!(
        (rows[0], rows.len()),
        ("| Test | Bytes | rmpi | again | Ratio |", 14),
        "{table}"
    );
    let is_positive = |cell: &str| {
        cell.trim_matches([' ', '*'])
            .parse::<f64>()
            .is_ok_and(|number| number > 0.0)
    };
    assert!(
        rows[1..]
            .iter()
            .all(|row| row.split('|').skip(3).take(2).all(is_positive)),
        "{table}"
    );
    let with_mpich = compare("-n 3 --tests barrier -- rmpi=$P \"mpich=$M -genv UCX_TLS sm,self\"")
        .succeeded()
        .out;
    assert!(with_mpich.contains("\n| barrier | 0 | "), "{with_mpich}");

    compare("-n 3 --tests fresh -- rmpi=$P ring:16:4")
        .exited(1, &["a ring needs two ranks", "job of ring:16:4 ended"]);
    compare("rmpi=$P nowhere").exited(1, &["nowhere: write NAME=PREFIX"]);
    compare("--sizes 7 -- a=$P b=$P").exited(2, &["multiples of 8"]);
}
