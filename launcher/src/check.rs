//! `rmpirun --check`: a table of the hosts, and a remedy for each problem.

use std::io::{self, Write};

use rmpi_control::settings::VerbsMode;
use rmpi_control::text;
use rmpi_verbs::ports::{Fabric, LOCKED_BYTES, Port};
use rmpi_verbs::{Probe, Unusable};

use crate::args::Args;
use crate::hosts::Host;
use crate::job::agents::Agents;
use crate::plan::Plan;
use crate::protocol::{Hello, PREAMBLE, RdmaPort};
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
    let apart = |hello, link| obstacle(hello, hellos().next()?, plan, link);
    // A job takes the first kind of fabric that joins all hosts.
    let is_on_all =
        |&link: &Fabric| hellos().all(|(_, hello)| usable_rate(hello, plan, Some(link)).is_some());
    let common = Fabric::ALL.into_iter().filter(is_on_all);
    let joining: Vec<Fabric> = common
        .clone()
        .filter(|&link| hellos().all(|(_, hello)| apart(hello, Some(link)).is_none()))
        .collect();
    let link = joining.iter().copied().chain(common).next();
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
            for problem in rdma_problems(hello, plan, link, best_rate)
                .into_iter()
                .chain(apart(hello, link))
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
    if let [first, second, ..] = joining[..]
        && wants_rdma
    {
        writeln!(
            out,
            "A job tries {first} first, and takes {second} if no datagram gets through."
        )?;
    }
    Ok(0)
}

/// A row for each of a host's RDMA ports, or one if it has none. The rows lack the first column.
fn host_rows(host: &Host, hello: &Hello, plan: &Plan) -> Vec<Vec<String>> {
    let login = if plan.remote.is_here(host) {
        "local"
    } else {
        "ok"
    };
    let is_waived = usable_ports(hello, plan, None).any(|(_, it)| it.lock_limit.is_none());
    let lock_limit = match hello.lock_limit.map(|bytes| text::bytes(bytes as u64)) {
        Some(limit) if is_waived => format!("{limit}, waived"),
        Some(limit) => limit,
        None => "unlimited".into(),
    };
    let host_cells = [
        login.into(),
        format!("{}+{:08x}", env!("CARGO_PKG_VERSION"), PREAMBLE.version),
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
        port.fabric().to_string(),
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
        .filter(move |it| it.port.is_allowed(choice))
}

/// Those that have passed the probe. `link` is the kind of fabric that the job takes, if all hosts have one.
fn usable_ports<'a>(
    hello: &'a Hello,
    plan: &'a Plan,
    link: Option<Fabric>,
) -> impl Iterator<Item = (&'a Port, &'a Probe)> {
    allowed_ports(hello, plan)
        .filter(move |it| link.is_none_or(|link| link == it.port.fabric()))
        .filter_map(|it| Some((&it.port, it.probe.as_ref()?.as_ref().ok()?)))
}

/// The rate of a host's fastest usable port.
fn usable_rate(hello: &Hello, plan: &Plan, link: Option<Fabric>) -> Option<f64> {
    usable_ports(hello, plan, link)
        .map(|(port, _)| port.gbit_per_s)
        .reduce(f64::max)
}

/// Why no usable port of a host can talk to one of the first host, if that is so.
fn obstacle(
    hello: &Hello,
    (first, theirs): (&Host, &Hello),
    plan: &Plan,
    link: Option<Fabric>,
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
    link: Option<Fabric>,
    best_rate: Option<f64>,
) -> Vec<String> {
    let mut problems = Vec::new();
    let rate = usable_rate(hello, plan, link);
    // A port that fails matters only if no other serves. A container sees adapters that it has no device node for.
    if rate.is_none() || link.is_none() {
        let verdicts =
            allowed_ports(hello, plan).filter_map(|it| it.probe.as_ref()?.as_ref().err());
        problems.extend(verdicts.filter_map(|verdict| match verdict {
            Unusable::Broken(problem) => Some(problem.clone()),
            Unusable::Unsupported(reason) if rate.is_none() => Some(format!(
                "{reason}, so the job cannot use verbs\n  Use another adapter, or pass --transport shm,tcp."
            )),
            Unusable::Unsupported(_) => None,
        }));
        problems.dedup();
    }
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
    if usable_ports(hello, plan, link)
        .filter_map(|(_, it)| it.lock_limit)
        .any(|limit| limit < AMPLE_LOCKED_BYTES)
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
