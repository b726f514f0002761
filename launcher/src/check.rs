//! `rmpirun --check`: a table of the hosts, and a remedy for each problem.

use std::io::{self, Write};

use rmpi_control::ports::{LOCKED_BYTES, Port};
use rmpi_control::rdma::{Probe, Unusable};
use rmpi_control::settings::VerbsMode;
use rmpi_control::text;

use crate::args::Args;
use crate::hosts::Host;
use crate::job::agents::Agents;
use crate::plan::Plan;
use crate::protocol::{self, Hello, PREAMBLE, RdmaPort};
use crate::{FAILURE, signals};

const HEADING: [&str; 10] = [
    "hosts", "login", "rmpirun", "memlock", "port", "state", "link", "rate", "MTU", "function",
];
/// How much a rank must be able to lock for full speed.
const AMPLE_LOCKED_BYTES: usize = 2 * LOCKED_BYTES;

/// Examines the hosts, and returns the exit status.
pub fn run(plan: &Plan, args: &Args) -> io::Result<u8> {
    let mut agents = Agents::new(plan, args)?;
    if let Some(signal) = agents.start_all(args.max_logins, None)? {
        return Ok(signals::exit_status(signal));
    }
    let hellos = || {
        agents
            .nodes
            .iter()
            .filter_map(|node| Some((node.host, node.hello.as_deref()?)))
    };
    // A job takes InfiniBand if every host has it, and else RoCE.
    let has_link = |is_infiniband| {
        hellos().all(|(_, hello)| {
            usable_ports(hello, plan, Some(is_infiniband))
                .next()
                .is_some()
        })
    };
    let link = [true, false].into_iter().find(|&it| has_link(it));
    let best_rate = hellos()
        .filter_map(|(_, hello)| usable_rate(hello, plan, link))
        .reduce(f64::max);
    let wants_rdma = plan.settings.transports.is_none_or(|it| it.verbs.is_some());

    // Each row and each problem is paired with its host, so that alike hosts can share a line.
    let mut rows = Vec::new();
    let mut problems = Vec::new();
    for node in &agents.nodes {
        let name = node.host.name.as_str();
        let Some(hello) = &node.hello else {
            rows.push((vec!["FAILED".to_owned()], name));
            problems.push((node.failure.clone().unwrap_or_default(), name));
            continue;
        };
        for row in host_rows(node.host, hello, plan) {
            rows.push((row, name));
        }
        if wants_rdma {
            let apart = hellos()
                .next()
                .and_then(|first| obstacle(hello, first, plan, link));
            for problem in rdma_problems(hello, plan, link, best_rate)
                .into_iter()
                .chain(apart)
            {
                problems.push((problem, name));
            }
        }
    }

    let mut table = vec![HEADING.map(String::from).to_vec()];
    for (cells, hosts) in text::group(rows) {
        table.push([vec![text::names(hosts)], cells].concat());
    }
    let mut out = io::stdout().lock();
    writeln!(out, "{}\n", text::table(&table, usize::MAX))?;
    if !problems.is_empty() {
        for (problem, hosts) in text::group(problems) {
            writeln!(out, "{}: {problem}", text::names(hosts))?;
        }
        return Ok(FAILURE);
    }
    let transport = if best_rate.is_some() && wants_rdma {
        "verbs"
    } else {
        "TCP"
    };
    writeln!(
        out,
        "No problems. Messages between nodes will use {transport}."
    )?;
    Ok(0)
}

/// A row for each of a host's RDMA ports, or one if it has none. The rows lack the first column.
fn host_rows(host: &Host, hello: &Hello, plan: &Plan) -> Vec<Vec<String>> {
    let login = if plan.remote.is_here(host) {
        "local"
    } else {
        "ok"
    };
    let lock_limit = hello
        .lock_limit
        .map_or("unlimited".into(), |bytes| text::bytes(bytes as u64));
    let host_cells = [
        login.into(),
        protocol::release(PREAMBLE.version),
        lock_limit,
    ];
    let row = |port_cells: &[String]| [&host_cells, port_cells].concat();
    if hello.rdma.is_empty() {
        return vec![row(&["none".into()])];
    }
    hello.rdma.iter().map(|it| row(&port_cells(it))).collect()
}

fn port_cells(RdmaPort { port, probe }: &RdmaPort) -> [String; 6] {
    let (state, mtu) = match probe {
        Some(Ok(probe)) if probe.has_shared_receive_queue => {
            (&*port.state, probe.address.mtu.to_string())
        }
        Some(Ok(probe)) => ("UD only", probe.address.mtu.to_string()),
        Some(Err(_)) => ("unusable", "?".into()),
        None => (&*port.state, "?".into()),
    };
    let function = if port.is_virtual_function {
        "virtual"
    } else {
        "physical"
    };
    [
        port.to_string(),
        state.into(),
        port.link_layer().into(),
        format!("{} Gb/s", port.gbit_per_s),
        mtu,
        function.into(),
    ]
}

/// The ports of a host that `--device` allows.
fn allowed_ports<'a>(hello: &'a Hello, plan: &'a Plan) -> impl Iterator<Item = &'a RdmaPort> {
    let choice = plan.settings.device.as_ref();
    hello
        .rdma
        .iter()
        .filter(move |it| choice.is_none_or(|choice| choice.includes(&it.port)))
}

/// Those that have passed the probe. `link` is whether the job takes InfiniBand, if the hosts agree on that.
fn usable_ports<'a>(
    hello: &'a Hello,
    plan: &'a Plan,
    link: Option<bool>,
) -> impl Iterator<Item = (&'a Port, &'a Probe)> {
    allowed_ports(hello, plan)
        .filter(move |it| link.is_none_or(|link| link == it.port.is_infiniband))
        .filter_map(|it| Some((&it.port, it.probe.as_ref()?.as_ref().ok()?)))
}

/// The rate of a host's fastest usable port.
fn usable_rate(hello: &Hello, plan: &Plan, link: Option<bool>) -> Option<f64> {
    usable_ports(hello, plan, link)
        .map(|(port, _)| port.gbit_per_s)
        .reduce(f64::max)
}

/// Why no usable port of a host can talk to one of the first host, if that is so.
fn obstacle(
    hello: &Hello,
    (first, theirs): (&Host, &Hello),
    plan: &Plan,
    link: Option<bool>,
) -> Option<String> {
    let mut found = None;
    for (port, ours) in usable_ports(hello, plan, link) {
        for (_, theirs) in usable_ports(theirs, plan, link) {
            let obstacle = ours.address.obstacle(&theirs.address)?;
            found.get_or_insert(format!("{port} and the port of {} {obstacle}", first.name));
        }
    }
    found
}

/// `best_rate` is the highest rate on any host.
fn rdma_problems(
    hello: &Hello,
    plan: &Plan,
    link: Option<bool>,
    best_rate: Option<f64>,
) -> Vec<String> {
    let rate = usable_rate(hello, plan, link);
    let verdicts =
        allowed_ports(hello, plan).filter(|it| link != Some(true) || it.port.is_infiniband);
    let mut problems: Vec<String> = verdicts
        .filter_map(|it| match it.probe.as_ref()?.as_ref().err()? {
            Unusable::Broken(problem) => Some(problem.clone()),
            Unusable::Unsupported(reason) if rate.is_none() => Some(format!(
                "{reason}, so the job cannot use verbs\n  Use another adapter, or pass --transport shm,tcp."
            )),
            Unusable::Unsupported(_) => None,
        })
        .collect();
    problems.dedup();
    let Some(rate) = rate else {
        let is_rdma_expected = best_rate.is_some()
            || plan.settings.device.is_some()
            || plan.settings.transports.is_some_and(|it| !it.tcp);
        // An idle RoCE port is just an unused Ethernet port, unless something says that RDMA is meant to work.
        let suspects =
            allowed_ports(hello, plan).filter(|it| is_rdma_expected || it.port.is_infiniband);
        problems.extend(suspects.filter_map(|it| it.port.trouble()));
        if problems.is_empty() && is_rdma_expected {
            let problem = "no RDMA port, so the job cannot use verbs\n  \
                           Load the adapter's driver; a guest also needs an SR-IOV virtual function.";
            problems.push(problem.into());
        }
        return problems;
    };
    if let Some(best) = best_rate.filter(|&best| rate < best) {
        problems.push(format!(
            "{rate} Gb/s, where other hosts have {best}\n  Check the cable and the switch port."
        ));
    }
    let needs_rc = plan
        .settings
        .transports
        .is_some_and(|it| it.verbs == Some(VerbsMode::Rc));
    if needs_rc && usable_ports(hello, plan, link).any(|(_, it)| !it.has_shared_receive_queue) {
        let problem = "RC needs a shared receive queue, and the adapter has none\n  Pass --transport shm,verbs to use UD.";
        problems.push(problem.into());
    }
    if hello
        .lock_limit
        .is_some_and(|limit| limit < AMPLE_LOCKED_BYTES)
    {
        let least = text::bytes(LOCKED_BYTES as u64);
        let ample = text::bytes(AMPLE_LOCKED_BYTES as u64);
        problems.push(format!(
            "a rank must lock {least} to start, and {ample} for full speed\n  \
             Raise `ulimit -l` (memlock in /etc/security/limits.conf)."
        ));
    }
    problems
}
