//! The conformance suite, the examples, the benchmarks and the README, on one machine.

use crate::harness::{ROOT, run};

#[test]
fn conforms_over_shared_memory_and_tcp() {
    for (options, transport) in [
        ("-n 2", "shm"),
        ("-n 19", "shm"),
        // The paths of a node with a core for each rank, on however few this one has.
        ("-n 3 -x RMPI_OVERSUBSCRIBED=0", "shm"),
        ("-n 8 -x RMPI_OVERSUBSCRIBED=0", "shm"),
        (
            "-n 19 -x RMPI_OVERSUBSCRIBED=0 -x RMPI_KERNEL_COPY=1",
            "shm",
        ),
        ("-n 2 -x RMPI_OVERSUBSCRIBED=1", "shm"),
        ("-n 2 -x RMPI_CACHE_SIZE=0 -x RMPI_KERNEL_COPY=1", "shm"),
        ("-n 2 -x RMPI_CACHE_SIZE=512K -x RMPI_KERNEL_COPY=0", "shm"),
        ("-n 7 -x RMPI_KERNEL_COPY=1", "shm"),
        ("-n 4 -x RMPI_CACHE_SIZE=1G", "shm"),
        ("-n 3 --transport tcp", "tcp"),
        ("-n 3 --progress thread", "shm"),
        ("-n 2 --progress thread --transport tcp", "tcp"),
        ("-n 6 -x RMPI_SYNC_SENDS=1", "shm"),
        ("-n 5 -x RMPI_UNMATCHED_BUDGET=1K", "shm"),
    ] {
        let ranks = options.split(' ').nth(1).unwrap();
        let job = run(&format!(
            "rmpirun {options} conformance {ranks} {}",
            if ranks == "19" { 1 << 20 } else { 16 << 20 }
        ));
        assert_eq!(
            job.printed(&[&format!(
                "{ranks} ranks conform over {transport} with seed {ranks}"
            )])
            .err,
            ""
        );
    }
}

/// The adapters' limits, and so the way that each long message takes, differ from seed to seed and from rank to rank.
#[test]
#[ignore = "needs the simulator feature; tests/run runs it"]
fn conforms_on_simulated_adapters() {
    for seed in 1..=40 {
        let budget = if seed % 5 < 2 { "20K" } else { "" };
        run(&format!(
            "RMPI_SIMULATOR={seed} RMPI_UNMATCHED_BUDGET={budget} simulated conformance"
        ))
        .printed(&[&format!("{} ranks passed with seed {seed}", 2 + seed % 3)]);
    }
}

/// The benchmarks send from one buffer that changes with each call, so a shared copy that outlived its call would show.
#[test]
fn collectives_share_copies_and_need_no_buffering() {
    for setting in [
        "RMPI_SYNC_SENDS=0",
        "RMPI_SYNC_SENDS=1",
        "RMPI_UNMATCHED_BUDGET=0",
        "RMPI_KERNEL_COPY=1",
    ] {
        for ranks in [5, 11] {
            let benchmarks =
                "broadcast allgather allreduce alltoall --sizes 8,1K,20K,700K --seconds 0 --json";
            let job = run(&format!(
                "{setting} rmpirun -n {ranks} rmpi-bench {benchmarks}"
            ))
            .succeeded();
            assert_eq!((job.out.lines().count(), &*job.err), (16, ""));
        }
    }
}

#[test]
#[ignore = "needs 9 GiB of memory; tests/run runs it"]
fn a_message_may_be_longer_than_4_gib() {
    for kernel_copy in [0, 1] {
        run(&format!(
            "RMPI_KERNEL_COPY={kernel_copy} rmpirun -n 2 scenario transfer 4294971392"
        ))
        .printed(&["4294971392 bytes are intact"]);
    }
}

/// Whether the kernel copied any of a job's long messages, all of which must be intact.
fn kernel_copies(options: &str) -> bool {
    run(&format!(
        "rmpirun --report {options} scenario long-messages 1 3000"
    ))
    .succeeded()
    .err
    .contains("kernel copy")
}

#[test]
fn long_messages_arrive_whoever_copies_them() {
    assert!(kernel_copies("-n 2") && kernel_copies("-n 2 -x RMPI_KERNEL_COPY=1"));
    assert!(kernel_copies("-n 5 -x RMPI_KERNEL_COPY=1"));
    assert!(!kernel_copies("-n 2 -x RMPI_KERNEL_COPY=0"));
}

/// Each rank is then process 1, at the same addresses, so its neighbour's id leads back to itself.
#[test]
#[ignore = "needs root; tests/run runs it"]
fn ranks_in_containers_of_their_own_do_without_the_kernel_copy() {
    assert!(!kernel_copies(
        "-n 2 -x RMPI_KERNEL_COPY=1 unshare --pid --fork setarch -R"
    ));
}

#[test]
fn memory_stays_small() {
    assert!(
        run("RMPI_CACHE_SIZE=2M rmpirun -n 128 scenario alltoall-memory 4096").number() <= 4096
    );
    assert!(
        run("rmpirun -n 2 scenario churn 100000").number() < 500,
        "communicators leak"
    );
}

#[test]
fn the_examples_check_themselves() {
    for ranks in [1, 4, 6] {
        for (example, words) in [
            ("hello", "hello from rank 0"),
            ("ring", "visited [0"),
            ("pi", "3.141592654"),
            ("heat", "as in a serial run"),
            ("cg", "converged"),
            ("sort", "sorted"),
            ("workers", "5133 primes"),
            ("stencil", "as it should"),
            ("gradients", "converged"),
            ("service", "served"),
            ("search", "99999 numbers"),
            ("hash_table", "1000 words"),
            ("stealing", "5133 primes"),
            ("lookup", "1000 squares"),
        ] {
            assert!(
                run(&format!("rmpirun -n {ranks} {example}"))
                    .succeeded()
                    .out
                    .contains(words),
                "{example} on {ranks}"
            );
        }
    }
}

#[test]
fn every_benchmark_checks_its_data_in_every_format() {
    let all = "pingpong bandwidth message-rate barrier broadcast reduce allreduce reduce-scatter scan gather scatter allgather alltoall";
    let job = run(&format!(
        "rmpirun -n 5 rmpi-bench {all} --sizes 0,8,200K --seconds 0 --json | tee 'a<b.json' && rmpi-bench --runs 'a<b.json' --plot p.svg && cat p.svg >&2"
    ));
    let job = job.exited(
        0,
        &[
            "<svg",
            "a&lt;b",
            "reduce-scatter",
            "Gb/s",
            "5 ranks on ",
            " over shm",
            "</svg>",
        ],
    );
    let rows: Vec<serde_json::Value> = job
        .out
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        rows.len() == 37
            && rows.iter().all(|row| row["transport"] == "shm"
                && row["median_us"].as_f64() <= row["p99_us"].as_f64())
    );
    let csv = run("rmpirun -n 2 rmpi-bench pingpong --sizes 8 --seconds 0 --csv --registered")
        .succeeded()
        .out;
    assert!(
        csv.starts_with("benchmark,ranks,hosts,transport,bytes,")
            && csv.contains("\n\"pingpong\",2,"),
        "{csv}"
    );
    run("rmpi-bench pingpong").exited(1, &["needs two ranks"]);
    run(r#"echo '{"benchmark":"bandwidth","bytes":1000,"median_us":1,"rated_gbit_per_s":100}' >a; rmpi-bench --runs a --plot p; grep 'link: 100 Gb/s' p"#)
        .succeeded();
    run("touch a.json; rmpi-bench --runs a.json --plot p.svg")
        .exited(1, &["a.json: there are no rows"]);
}

/// The README's blocks of one language.
pub fn readme_blocks(language: &str) -> Vec<String> {
    blocks("README.md", language)
}

/// The recipe that has these `words`.
pub fn recipe(words: &str) -> String {
    let mut recipes = blocks("docs/recipes.md", "sh").into_iter();
    recipes.find(|recipe| recipe.contains(words)).unwrap()
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    std::fs::read_to_string(ROOT.join(page))
        .unwrap()
        .split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .map(String::from)
        .collect()
}

/// The README's command that starts with `words`, without its comment.
pub fn readme_command(words: &str) -> String {
    let blocks = readme_blocks("sh").concat();
    blocks
        .lines()
        .find(|line| line.starts_with(words))
        .unwrap()
        .split(" #")
        .next()
        .unwrap()
        .trim()
        .into()
}

/// Builds a project of its own from the README's program, as a user would.
#[test]
#[ignore = "builds for a minute; tests/run runs it"]
fn the_readme_works_in_a_new_project() {
    let project = tempfile::tempdir().unwrap();
    let manifest = format!(
        "[dependencies]\nrmpi = {{ path = \"{}/crates/rmpi\" }}",
        ROOT.display()
    );
    std::fs::write(
        project.path().join("Cargo.toml"),
        format!("[package]\nname = \"app\"\nedition = \"2024\"\n{manifest}"),
    )
    .unwrap();
    std::fs::create_dir(project.path().join("src")).unwrap();
    std::fs::write(
        project.path().join("src/main.rs"),
        &readme_blocks("rust")[0],
    )
    .unwrap();
    let command = readme_command("cargo rmpirun").replace(" --release", "");
    let own_runner = "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=env";
    let job = run(&format!(
        "cd '{}' && cp $ROOT/Cargo.lock . && {own_runner} CARGO_TARGET_DIR=$BIN/../readme {command}",
        project.path().display()
    ));
    job.printed(&[
        "rank 0 of 4: the sum is 6",
        "rank 1 of 4: the sum is 6",
        "rank 2 of 4: the sum is 6",
        "rank 3 of 4: the sum is 6",
    ]);
    let test = "#[test] fn size() { assert_eq!(rmpi::run(|world| world.allreduce_one(1, rmpi::op::Sum)).unwrap(), 3) }";
    let wrong = "#[test] fn wrong() { rmpi::run(|world| world.allreduce(&mut [1.0f64], rmpi::op::BitOr)).unwrap() }";
    let cargo = format!(
        "cd '{}' && CARGO_TARGET_DIR=$BIN/../readme cargo rmpirun -n 3 -j1",
        project.path().display()
    );
    std::fs::create_dir(project.path().join("tests")).unwrap();
    std::fs::write(project.path().join("tests/size.rs"), test).unwrap();
    std::fs::write(project.path().join("tests/wrong.rs"), wrong).unwrap();
    let job = run(&format!("{cargo} --test size")).succeeded();
    assert_eq!(job.out.matches("1 passed").count(), 3);
    run(&format!("{cargo} --test wrong")).exited(101, &["pass a closure instead"]);
    for body in [
        "let _ = async { world.start_barrier().unwrap().await };",
        "std::thread::scope(|threads| drop(threads.spawn(|| world.rank())));",
        "let transfer = world.start_barrier().unwrap(); std::thread::spawn(|| transfer.wait());",
    ] {
        std::fs::write(
            project.path().join("tests/wrong.rs"),
            format!("fn wrong(world: &rmpi::Comm) {{ {body} }}"),
        )
        .unwrap();
        run(&format!("{cargo} --test wrong")).exited(101, &["world.share()"]);
    }
}

#[test]
#[ignore = "makes a release build; tests/run runs it"]
fn the_readme_benchmark_runs_from_one_cargo_command() {
    let job = run(&format!(
        "cd $ROOT && {} --seconds 0",
        readme_command("cargo rmpi-bench")
    ))
    .succeeded();
    assert!(
        job.out.starts_with("# pingpong: 2 ranks on ")
            && job.out.contains("over shm")
            && job.out.contains("16777216")
    );
}
