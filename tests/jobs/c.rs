//! The C face, installed as a user installs it, beside MPICH's library of the same ABI.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use crate::harness::{BIN, Finished, ROOT, Rig, run};

/// Runs `line` with `$P` as the prefix that rmpi is installed under, and `$C` as the folder of the C tests.
pub fn with_prefix(line: &str) -> Finished {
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

/// The programs that keep a log, each with the options of one of its forms.
pub const PROGRAMS: [&str; 24] = [
    "point.c",
    "collectives.c",
    "objects.c",
    "errors.c",
    "attributes.c",
    "topologies.c",
    "requests.c",
    "requests.c -DLARGE",
    "datatypes.c",
    "datatypes.c -DLARGE",
    "windows.c",
    "windows.c -DLARGE",
    "files.c",
    "files.c -DLARGE",
    "forms.c",
    "forms.c -DLARGE",
    "forms.c -DNONBLOCKING",
    "forms.c -DLARGE -DNONBLOCKING",
    "forms.c -DPERSISTENT",
    "forms.c -DLARGE -DPERSISTENT",
    "groups.c",
    "groups.c -DNONBLOCKING",
    "groups.c -DPERSISTENT",
    "restarts.c",
];

/// Writes the header with which `-DLARGE` renames each function to its large-count form.
pub const MAKE_LARGE_H: &str =
    r"sed -n 's/^int \(MPI_\w*\)_c(.*/#define \1 \1_c/p' $P/include/mpi.h >large.h";

/// The lines that `line` prints.
pub fn names(line: &str) -> BTreeSet<String> {
    let out = with_prefix(line).succeeded().out;
    out.lines().map(String::from).collect()
}

const EXPORTED: &str = "nm -D --defined-only --format=just-symbols";
/// Prints the names of the functions that its input declares.
const DECLARED: &str = r"sed -n 's/^\w* \(P\?MPI_\w*\)(.*/\1/p'";

#[test]
fn the_header_the_library_and_the_manual_have_the_same_functions() {
    let exported = names(&format!("{EXPORTED} $P/lib/libmpi_abi.so | grep -v ^rmpi_"));
    assert_eq!(names(&format!("{DECLARED} $P/include/mpi.h")), exported);
    let manual = std::fs::read_to_string(ROOT.join("docs/c.md")).unwrap();
    let list = run("rmpi-header --manual").succeeded().out;
    assert!(manual.contains(&list), "docs/c.md should have:\n{list}");
    with_prefix("readelf -d $P/lib/libmpi_abi.so | grep 'soname: .libmpi_abi.so.1'").succeeded();
}

#[test]
fn the_tests_call_every_supported_function() {
    let supported = names(&format!(
        "grep -v RMPI_UNSUPPORTED $P/include/mpi.h | {DECLARED} | grep ^MPI_"
    ));
    let builds = PROGRAMS
        .iter()
        .chain(&["extras.c", "mistakes.c"])
        .map(|program| {
            format!("$P/bin/rmpicc -I. -c $C/{program} -o t.o && nm -u --format=just-symbols t.o")
        });
    let builds = builds.collect::<Vec<_>>().join(" && ");
    let called = names(&format!("{MAKE_LARGE_H} && {builds}"));
    let missing: Vec<_> = supported.difference(&called).collect();
    assert!(missing.is_empty() && supported.len() > 300, "{missing:?}");
}

#[test]
fn the_c_tests_pass() {
    for program in PROGRAMS {
        with_prefix(&format!("{MAKE_LARGE_H}; $P/bin/rmpicc -I. -Wall -Wextra -Werror $C/{program} -o t && for n in 4 11 '5 --progress thread' '4 --transport tcp --data-net lo'; do $P/bin/mpiexec -n $n ./t || exit; done")).succeeded();
    }
}

#[test]
fn the_extras_and_the_extremes_work() {
    let tests = "'fortran 0' 'external 0' 'long_vector 100000000' 'deep_type 300000'";
    let line = format!(
        "for test in {tests}; do ./t $test || exit; done; rmpirun -n 2 ./t large_count 5 && rmpirun -n 3 ./t wide_table 8000000"
    );
    with_program("extras", &line).succeeded();
}

#[test]
fn threads_work_at_every_level() {
    for level in ["single", "serialized", "multiple"] {
        on_each_transport("threads", 3, &format!("{level} 100"));
        with_program("threads", &format!("rmpirun -n 3 ./t abort-{level} 0"))
            .failed(42, &["rank 1 called MPI_Abort with status 42"]);
    }
    with_program("threads", "for _ in {1..10}; do rmpirun -n 2 --timeout 60 --progress thread ./t multiple 100 || exit; done").succeeded();
}

#[test]
fn an_unsupported_function_warns_and_then_fails() {
    let message = "MPI_Open_port: rmpi does not support spawning and connecting";
    with_program("unsupported", "rmpirun -n 2 ./t").failed(1, &["warning: call to", message]);
    let returned = with_prefix("$P/bin/rmpicc -Werror -flto $C/unsupported.c && ./a.out return");
    assert!(returned.succeeded().out.contains(message));
}

#[test]
fn a_profiler_sees_the_programs_calls() {
    let linked = "$P/bin/rmpicc $C/point.c $C/profiler.c -o t && rmpirun -n 4 ./t";
    let preloaded =
        "$P/bin/rmpicc -shared -fPIC $C/profiler.c -o p.so && $P/bin/rmpicc $C/point.c -o t &&
        rmpirun -n 4 env LD_PRELOAD=$PWD/p.so ./t";
    let [linked, preloaded] = [linked, preloaded].map(|line| with_prefix(line).succeeded().err);
    assert!(
        linked.starts_with("sends: ") && !linked.contains("sends: 0"),
        "{linked}"
    );
    assert_eq!(linked.len(), preloaded.len());
}

#[test]
fn a_rust_program_may_not_call_mpi_init_too() {
    for launcher in ["", "rmpirun -n 2"] {
        let line = format!("{launcher} scenario mpi-init $P/lib/libmpi_abi.so");
        with_prefix(&line).exited(
            1,
            &["Rust API and MPI_Init in one process is not supported"],
        );
    }
}

#[test]
fn the_wrappers_answer_build_systems() {
    let asked = with_prefix(
        "for words in mpicc\\ {-show,--showme,-compile-info,-link_info,--showme:compile,-showme:link,--showme:libs} \
            'mpic++ -show -cxx=g++ -c a.cc'; do $P/bin/$words; done | sed \"s|$P|P|g\"",
    );
    let link = "-LP/lib -Wl,-rpath,P/lib -lmpi_abi";
    let whole = format!("cc -IP/include {link}");
    let compile = ["cc -IP/include", "-IP/include", "g++ -IP/include -c a.cc"];
    asked.printed(&[&compile[..], &[&whole, &whole, &whole, link, "mpi_abi"]].concat());
    with_prefix("$P/bin/mpicc -static $C/point.c").exited(1, &["no static library"]);
    with_prefix("$P/bin/mpifort -show").exited(1, &["MPICH's mpifort"]);
    with_prefix("RMPI_CC='env cc -DARGUMENT' $P/bin/mpicc $C/point.c").succeeded();
    with_prefix("RMPI_CC=$P/bin/mpicc $P/bin/mpicc $C/point.c").exited(1, &["Set RMPI_CC"]);
    let flags = "$(PKG_CONFIG_PATH=$P/lib/pkgconfig pkg-config --cflags --libs rmpi)";
    with_prefix(&format!("cc $C/point.c {flags} && rmpirun -n 4 ./a.out")).succeeded();
}

#[test]
#[ignore = "needs Python's venv, which tests/run installs"]
fn the_wheel_fills_a_virtual_environment() {
    run("wheel=$(RMPI_BUILD_DIR=$BIN $ROOT/crates/abi/packaging/wheel dist) && python3 -m venv v && . v/bin/activate &&
        pip -q install --no-index $wheel && mpicc $ROOT/tests/c/point.c && mpiexec -n 4 ./a.out && ldd a.out | grep $PWD/v/lib")
    .succeeded();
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
    mistake("varying").failed(1, &["alltoallv of i32", "alltoallv of f32"]);
    mistake("rank").failed(1, &["rank 1 on ", "MPI_Send: there is no rank 2"]);
    mistake("abort").failed(42, &["rank 1 on ", "called MPI_Abort with status 42"]);
}

/// The launcher's options for each way between two ranks on this host.
const TRANSPORTS: [&str; 2] = ["--transport shm", "--transport tcp --data-net lo"];

/// Builds `program` of the C tests as `t`, and then runs `line`.
pub fn with_program(program: &str, line: &str) -> Finished {
    with_prefix(&format!(
        "$P/bin/rmpicc -O1 -Wall -Wextra -Werror $C/{program}.c -lm -o t && {line}"
    ))
}

/// Runs `program` with `arguments` over each transport.
pub fn on_each_transport(program: &str, ranks: usize, arguments: &str) -> [Finished; 2] {
    TRANSPORTS.map(|transport| {
        let line = format!("rmpirun -n {ranks} {transport} ./t {arguments}");
        with_program(program, &line).succeeded()
    })
}

/// Callgrind, without what a loop of polls does as time passes. That depends on the machine's load, not on the requests.
pub const CALLGRIND: &str = "valgrind -q --tool=callgrind '--toggle-collect=*::sample_polling'";

/// The instructions that `test` of costs.c takes for each N in `sizes`.
fn instructions<const RUNS: usize>(test: &str, sizes: [u64; RUNS]) -> [u64; RUNS] {
    sizes.map(|n| {
        let valgrind = format!("{CALLGRIND} --collect-atstart=yes --callgrind-out-file=counts");
        let line = format!("{valgrind} ./t {test} {n} && sed -n 's/^totals: //p' counts");
        with_program("costs", &line).number()
    })
}

/// Given the counts for N, 2N and 4N, the second step is twice the first if the cost is linear, and four times if it is
/// quadratic. Taking differences removes the cost of starting.
#[track_caller]
fn assert_linear(test: &str, counts: [u64; 3]) {
    let first_step = counts[1] - counts[0];
    let second_step = counts[2] - counts[1];
    assert!(10 * second_step < 23 * first_step, "{test}: {counts:?}");
}

#[test]
#[ignore = "needs Valgrind, which tests/run installs"]
fn many_requests_cost_in_proportion_to_their_number() {
    for test in [
        "freed",
        "freed_sends",
        "any",
        "any_in_order",
        "testall",
        "failures",
        "cancel",
    ] {
        assert_linear(test, instructions(test, [4096, 8192, 16384]));
    }
}

#[test]
#[ignore = "needs Valgrind, which tests/run installs"]
fn many_objects_cost_in_proportion_to_their_number() {
    for test in ["nested_types", "strays"] {
        assert_linear(test, instructions(test, [2048, 4096, 8192]));
    }
}

#[test]
#[ignore = "needs Valgrind, which tests/run installs"]
fn a_poll_does_not_cost_more_for_each_outstanding_collective() {
    let [few, many] = [500, 2000].map(|n| {
        // Only rank 0 is counted, and only while it waits for nothing.
        let valgrind = format!("{CALLGRIND} --toggle-collect=start_and_poll");
        let output = "--callgrind-out-file=counts%q{RMPI_RANK}";
        let job = format!("rmpirun -n 2 {valgrind} {output} ./t polled_collectives {n}");
        with_program(
            "backlog",
            &format!("{job} && sed -n 's/^totals: //p' counts0"),
        )
        .number()
    });
    // A send that finds no room passes through the backlog, which adds up to a third. So a linear cost gives 4 to 5
    // times as many instructions, and a quadratic one up to 16.
    assert!(many < 7 * few, "{few}, {many}");
}

#[test]
#[ignore = "needs Valgrind, which tests/run installs"]
fn a_datatype_costs_its_message_and_not_its_extent() {
    for (test, large) in [
        ("roomy_receive", 1_000_000),
        ("sparse_reduction", 1_000_000),
        ("long_vector", 100_000_000),
    ] {
        let counts = instructions(test, [1000, large]);
        assert!(counts[1] < counts[0] + 100_000, "{test}: {counts:?}");
    }
}

#[test]
#[ignore = "needs Valgrind, which tests/run installs"]
fn a_grid_for_a_number_with_many_divisors_is_found_quickly() {
    for count in instructions("dims_create", [735_134_400, 2_095_133_040, 2_147_483_647]) {
        assert!(count < 50_000_000, "{count}");
    }
}

#[test]
#[ignore = "needs Valgrind, which tests/run installs"]
fn faces_that_interleave_are_exchanged_without_a_copy() {
    let [apart, interleaved] = instructions("faces", [0, 1]);
    // Sixty exchanges, each with its proof that the faces do not overlap.
    assert!(interleaved < apart + 60 * 1000, "{apart}, {interleaved}");
}

#[test]
fn derived_datatypes_arrive_whatever_the_layout_at_each_end() {
    // In ints: the smallest message, one eager fragment, several, and a rendezvous.
    for n in [12, 600, 20_000, 300_000] {
        on_each_transport("layouts", 2, &format!("messages {n}"));
        with_program("layouts", &format!("./t messages {n}")).succeeded();
    }
}

#[test]
fn a_freed_receive_fills_its_derived_datatype() {
    for n in [12, 300_000] {
        on_each_transport("layouts", 2, &format!("freed_receive {n}"));
    }
}

#[test]
fn derived_datatypes_pass_through_collectives() {
    for n in [12, 100_000] {
        on_each_transport("layouts", 3, &format!("collectives {n}"));
    }
}

#[test]
fn a_million_small_messages_fit_the_default_budget() {
    on_each_transport("backlog", 2, "unexpected 1000000");
}

#[test]
fn freed_sends_arrive() {
    on_each_transport("backlog", 2, "fire_and_forget 400000");
}

#[test]
fn a_pending_send_takes_little_memory_at_its_receiver() {
    for job in on_each_transport("backlog", 2, "pending_sends 1000000") {
        let bytes = job.number();
        // The record may take 64 bytes. The rest is the transport's buffers, shared among a million.
        assert!(bytes <= 72, "{bytes} bytes each");
    }
}

#[test]
fn thousands_of_collectives_may_be_outstanding() {
    on_each_transport("backlog", 3, "collectives 5000");
}

#[test]
fn a_long_array_of_requests_gives_each_of_them_once() {
    on_each_transport("backlog", 2, "long_array 1000");
}

#[test]
fn a_long_iallreduce_needs_few_tests_or_only_the_thread() {
    let job = |words: &str| with_program("overlap", &format!("rmpirun {words}")).number();
    assert!(job("-n 2 ./t tests") <= 5);
    assert!(job("-n 4 ./t tests") <= 10);
    for transport in TRANSPORTS {
        assert_eq!(
            job(&format!("-n 3 {transport} --progress thread ./t thread")),
            0
        );
    }
}

#[test]
fn no_floating_point_flag_is_raised() {
    for test in ["flags", "traps"] {
        for job in on_each_transport("process", 2, test) {
            job.printed(&["ok", "ok"]);
        }
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn verbs_leaves_flags_and_signals_alone_too() {
    with_prefix("$P/bin/rmpicc -O1 $C/process.c -lm -o $BIN/process").succeeded();
    let rig = Rig::guests();
    for test in ["flags", "traps", "signals"] {
        rig.run(&format!(
            "rmpirun -H node1,node2 --transport verbs process {test} 4"
        ))
        .printed(&["ok", "ok"]);
    }
}

#[test]
fn a_blocked_signal_is_left_for_the_program() {
    for job in on_each_transport("process", 2, "signals") {
        job.printed(&["ok", "ok"]);
    }
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn one_binary_prints_the_same_on_rmpi_and_on_mpich() {
    // MPICH's MPI_Ibcast between groups takes the root for one of the receivers.
    for program in PROGRAMS.iter().filter(|it| !it.starts_with("groups.c -D")) {
        let build = format!(
            "{MAKE_LARGE_H}; echo '#include <mpi_abi.h>' >mpi.h; cc -I. -I$M/include $C/{program} -L$P/lib -lmpi_abi -o t"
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
    let constants = r"grep -ow 'MPI_[A-Z0-9_]*' $M/include/mpi_abi.h | grep -vE '_ABI$|^MPI_T$'";
    let constants = names(constants);
    let fields = ["MPI_SOURCE", "MPI_TAG", "MPI_ERROR"];
    let mut values: Vec<String> = constants
        .iter()
        .map(|name| {
            if fields.contains(&name.as_str()) {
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
    assert!(ours == theirs && values.len() > 300, "{ours}\n{theirs}");
    // A declaration that differs from MPICH's does not compile after it.
    with_prefix(r"grep -E '^\w+ P?MPI_|^typedef \w+ MPI_\w+\(.*;' $P/include/mpi.h |
        cc -fsyntax-only -DMPI_Fint=int '-DRMPI_UNSUPPORTED(area)=' -include $M/include/mpi_abi.h -xc -").succeeded();
    let theirs = names(&format!("{DECLARED} $M/include/mpi_abi.h"));
    let ours = names(&format!("{EXPORTED} $P/lib/libmpi_abi.so"));
    assert!(theirs.len() > 1300 && theirs.is_subset(&ours));
}

#[test]
#[ignore = "needs CMake, which tests/run installs"]
fn cmake_finds_it_for_c_and_cxx() {
    let project = "cmake_minimum_required(VERSION 3.10)\nproject(t C CXX)\nfind_package(MPI REQUIRED)\nadd_executable(t t.cpp)\ntarget_link_libraries(t MPI::MPI_CXX)
include(CheckSymbolExists)\nset(CMAKE_REQUIRED_LIBRARIES MPI::MPI_C)
check_symbol_exists(MPI_COMM_TYPE_SHARED mpi.h A)\ncheck_symbol_exists(MPI_THREAD_MULTIPLE mpi.h B)
if(NOT A OR NOT B)\nmessage(FATAL_ERROR constants)\nendif()";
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
        "-n 3 --sizes 8 40000 --all-times --plot p.svg rmpi=$P again=$P && grep -q again p.svg",
    );
    let table = table.succeeded().out;
    let rows: Vec<&str> = table
        .lines()
        .filter(|line| line.starts_with("| "))
        .collect();
    assert_eq!(
        (rows[0], rows.len()),
        ("| Test | Bytes | rmpi | again | Ratio |", 50),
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
    let with_mpich =
        compare("-n 3 --all-times --tests barrier -- rmpi=$P \"mpich=$M -genv UCX_TLS sm,self\"")
            .succeeded()
            .out;
    assert!(with_mpich.contains("\n| barrier | 0 | "), "{with_mpich}");

    compare("-n 3 --tests fresh -- rmpi=$P ring:16:4")
        .exited(1, &["a ring needs two ranks", "job of ring:16:4 ended"]);
    compare("rmpi=$P nowhere").exited(1, &["nowhere: write NAME=PREFIX"]);
    compare("--sizes 7 -- a=$P b=$P").exited(2, &["multiples of 8"]);
}

#[test]
fn a_crash_beside_a_gpu_driver_says_that_its_memory_is_not_supported() {
    let crash = |preload: &str| {
        with_prefix(&format!(
            r#"echo 'int main() {{ MPI_Init(0, 0); MPI_Send((void *)64, 8, MPI_BYTE, 0, 0, MPI_COMM_WORLD); }}' >t.c &&
            $P/bin/mpicc -include mpi.h t.c && cc -shared -xc /dev/null -o libcuda.so.1 && rmpirun -n 1 env {preload} ./a.out"#
        ))
        .failed(139, &["SIGSEGV in MPI_Send"])
    };
    assert!(crash("LD_PRELOAD=./libcuda.so.1").err.contains("GPU"));
    assert!(!crash("").err.contains("GPU"));
}

#[test]
#[ignore = "builds for a minute; tests/run runs it"]
fn a_rust_program_lends_a_communicator_to_a_c_library() {
    let manifest = r#"[package]\nname = "lender"\nedition = "2024"\n[dependencies]\nrmpi.path = "%s/crates/rmpi"\nrmpi-abi.path = "%s/crates/abi""#;
    let job = with_prefix(&format!(
        r#"printf '{manifest}' $ROOT $ROOT >Cargo.toml && cp $ROOT/Cargo.lock . && mkdir src && cp $C/lender.rs src/main.rs &&
        $P/bin/mpicc -shared -fPIC $C/library.c -o libsum.so &&
        CARGO_TARGET_DIR=$BIN/../readme cargo rustc -q -- -L. -Clink-arg=-Wl,-rpath,$PWD && rmpirun -n 3 $BIN/../readme/debug/lender"#
    ));
    job.printed(&["2 of 3", "1 of 3", "2 of 3"]);
}
