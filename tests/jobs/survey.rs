//! `rmpi-bench links` and `rmpirun --check`, with faults planted among hosts in namespaces.

use serde_json::Value;

use crate::harness::{Finished, crowd, run};

/// Runs `rmpirun` on so many hosts, whose data goes over ib0, between `plant` and `undo`.
fn with_fault(plant: &str, undo: &str, hosts: usize, arguments: &str) -> Finished {
    let _turn = crowd();
    run(&format!(
        r#"{plant} || exit 99
        rmpirun -H 'c[1-{hosts}]' --rsh "$ROOT/tests/rig/crowd on" --control-net eth0 --data-net ib0 {arguments}
        status=$?; {undo}; exit $status"#
    ))
}

/// `device` is a namespace and one of its interfaces, whose outgoing rate is limited.
fn links_with_limit(device: (&str, &str), rate: &str, hosts: usize, options: &str) -> Finished {
    let tc = |verb| format!("tc -n rmpi-{} qdisc {verb} dev {} root", device.0, device.1);
    let plant = format!("{} tbf rate {rate} burst 64kb latency 50ms", tc("add"));
    with_fault(
        &plant,
        &tc("delete"),
        hosts,
        &format!("rmpi-bench links --seconds 0.05 {options}"),
    )
}

fn with_dead_link(hosts: usize, arguments: &str) -> Finished {
    let set = |state| format!("ip -n rmpi-hub link set c3-ib {state}");
    with_fault(&set("nomaster"), &set("master bridge1"), hosts, arguments)
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    assert!(
        words.iter().all(|words| text.contains(words)),
        "{words:?} in {text}"
    );
}

#[test]
#[ignore = "needs the crowd of tests/run"]
fn a_node_that_is_slow_in_one_direction_is_named() {
    let sender = links_with_limit(
        ("c4", "ib0"),
        "200mbit",
        5,
        "--plot map.svg || grep -c '<rect x' map.svg",
    );
    assert_has(
        &sender.out,
        &[
            "slow nodes: c4\nother slow links: none\n  c4: sends slowly: 0.",
            "\n40\n",
        ],
    );
    let receiver = links_with_limit(("hub", "c9-ib"), "50mbit", 12, "");
    let receiver = receiver.exited(1, &["links: round 7 of 7", "measuring suspects again"]);
    assert_has(
        &receiver.out,
        &["slow nodes: c9\nother slow links: none\n  c9: receives slowly: 0.0"],
    );
}

#[test]
#[ignore = "needs the crowd of tests/run"]
fn the_survey_goes_on_past_dead_links() {
    let job = with_dead_link(5, "rmpi-bench links --seconds 0.05").exited(1, &[]);
    assert_has(
        &job.out,
        &["slow nodes: c3\nother slow links: none\n  c3: no message gets through"],
    );
    assert_eq!(
        (
            job.out.matches("  tcp on ib0").count(),
            job.out.matches("DEAD").count()
        ),
        (20, 8)
    );

    let route = |verb| format!("ip -n rmpi-c2 route {verb} unreachable 10.94.0.4");
    let pair = with_fault(
        &route("add"),
        &route("delete"),
        5,
        "rmpi-bench links --seconds 0.05 --json",
    );
    let pair = pair.exited(
        1,
        &["slow nodes: none\nother slow links: c2 to c4, c4 to c2\n"],
    );
    let rows = pair
        .out
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(rows.filter(|row| row["error"].is_string()).count(), 2);
}

#[test]
#[ignore = "needs the crowd of tests/run"]
fn twenty_surveys_of_a_healthy_and_busy_cluster_name_nothing() {
    for _ in 0..20 {
        let job = with_fault(
            "{ timeout 100 sh -c 'while :; do :; done' & }",
            "kill $!",
            5,
            "rmpi-bench links --seconds 0.05",
        );
        assert_has(
            &job.succeeded().out,
            &["slow nodes: none\nother slow links: none\n"],
        );
    }
}

#[test]
#[ignore = "needs the crowd of tests/run"]
fn check_sends_messages_over_the_data_network() {
    let healthy = with_fault(":", ":", 6, "--check").succeeded().out;
    assert_has(
        &healthy,
        &["No problems", "both ways on 9 links, over tcp on ib0"],
    );
    let turn = crowd();
    let piped = run(
        r#"printf 'c1\nc2\n' | rmpirun -f /dev/stdin --rsh "$ROOT/tests/rig/crowd on" --control-net eth0 --check"#,
    );
    assert_has(
        &piped.succeeded().out,
        &["No problems", "both ways on 1 link"],
    );
    drop(turn);
    let dead = with_dead_link(6, "--check --json").exited(1, &[]).out;
    let dead: Value = serde_json::from_str(&dead).unwrap();
    let problems = dead["problems"].as_array().unwrap();
    assert!(
        dead["ok"] == false && problems.len() == 1 && problems[0]["where"] == "c3",
        "{dead}"
    );
    assert_eq!(dead["ports"][5]["host"], "c6");
}

#[test]
fn a_row_without_a_benchmark_is_refused_and_those_of_links_are_not() {
    let rows = r#"echo '{"benchmark":"a","median_us":1}
{"from":"a","to":"b","gbit_per_s":1.0}' >runs.json"#;
    let plot = "rmpi-bench --runs runs.json --plot p.svg";
    run(&format!("{rows}; {plot}")).succeeded();
    run(&format!(
        r#"{rows}; echo '{{"median_us":1}}' >>runs.json; {plot}"#
    ))
    .exited(1, &["runs.json:3: the row has no `benchmark`"]);
}
