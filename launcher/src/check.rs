//! `rmpirun --check`: a table of the hosts, and a remedy for each problem.

use std::io::{self, Write};

use rmpi_control::ports::{LOCKED_BYTES, Port};
use rmpi_control::text;

use crate::args::Args;
use crate::job::fleet::Fleet;
use crate::plan::Plan;
use crate::protocol::{self, Hello, PREAMBLE};

pub fn run(plan: &Plan, args: &Args) -> io::Result<u8> {
    let mut fleet = Fleet::new(plan, args)?;
    if let Some(signal) = fleet.gather(None)? {
        return Ok(128 + signal as u8);
    }
    let greeted = || fleet.nodes.iter().filter_map(|node| node.hello.as_ref());
    let active_rates = || greeted().map(|hello| best_rate(hello, plan));
    let best = active_rates().flatten().reduce(f64::max);
    let wants_rdma = plan.settings.transports.is_none_or(|it| it.verbs.is_some());

    let (mut rows, mut problems) = (Vec::new(), Vec::new());
    for node in &fleet.nodes {
        let name = node.host.name.as_str();
        let Some(hello) = &node.hello else {
            rows.push((vec!["FAILED".to_owned()], name));
            problems.push((node.failure.clone().unwrap_or_default(), name));
            continue;
        };
        let reached = if plan.remote.is_here(node.host) {
            "local"
        } else {
            "ok"
        };
        let lock_limit = hello
            .lock_limit
            .map_or("unlimited".into(), |bytes| text::bytes(bytes as u64));
        let start = [
            reached.into(),
            protocol::release(PREAMBLE.version),
            lock_limit,
        ];
        rows.extend(
            hello
                .rdma
                .iter()
                .map(|(port, mtu, _)| ([&start[..], &port_cells(port, *mtu)].concat(), name)),
        );
        rows.extend(
            hello
                .rdma
                .is_empty()
                .then(|| ([&start[..], &["none".into()]].concat(), name)),
        );
        problems.extend(
            rdma_problems(hello, plan, best)
                .into_iter()
                .filter(|_| wants_rdma)
                .map(|problem| (problem, name)),
        );
    }

    let heading = [
        "hosts", "login", "rmpirun", "memlock", "port", "state", "link", "rate", "MTU", "function",
    ]
    .map(String::from);
    let folded = text::group(rows)
        .into_iter()
        .map(|(cells, hosts)| [vec![text::names(hosts)], cells].concat());
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "{}\n",
        text::table(
            &[heading.to_vec()]
                .into_iter()
                .chain(folded)
                .collect::<Vec<_>>(),
            usize::MAX
        )
    )?;
    for (problem, hosts) in text::group(problems.iter().cloned()) {
        writeln!(out, "{}: {problem}", text::names(hosts))?;
    }
    if problems.is_empty() {
        writeln!(
            out,
            "No problems. Messages between nodes will use {}.",
            if best.is_some() && wants_rdma {
                "verbs, in programs that are built with that feature"
            } else {
                "TCP"
            }
        )?;
    }
    Ok(if problems.is_empty() {
        0
    } else {
        crate::FAILURE
    })
}

fn port_cells(port: &Port, mtu: Option<usize>) -> [String; 6] {
    [
        port.to_string(),
        port.state.clone(),
        port.link_layer().into(),
        format!("{} Gb/s", port.gbit_per_s),
        mtu.map_or("?".into(), |mtu| mtu.to_string()),
        if port.is_virtual_function {
            "virtual"
        } else {
            "physical"
        }
        .into(),
    ]
}

fn candidates<'a>(
    hello: &'a Hello,
    plan: &'a Plan,
) -> impl Iterator<Item = &'a (Port, Option<usize>, bool)> {
    hello.rdma.iter().filter(|(port, ..)| {
        plan.settings
            .device
            .as_ref()
            .is_none_or(|device| device.includes(port))
    })
}

fn best_rate(hello: &Hello, plan: &Plan) -> Option<f64> {
    candidates(hello, plan)
        .filter(|(port, ..)| port.is_active())
        .map(|(port, ..)| port.gbit_per_s)
        .reduce(f64::max)
}

/// `best` is the highest rate on any host.
fn rdma_problems(hello: &Hello, plan: &Plan, best: Option<f64>) -> Vec<String> {
    let mut problems = Vec::new();
    let Some(rate) = best_rate(hello, plan) else {
        let is_expected = best.is_some()
            || plan.settings.device.is_some()
            || plan.settings.transports.is_some_and(|it| !it.tcp);
        problems.extend(
            candidates(hello, plan)
                .filter(|(port, ..)| is_expected || port.is_infiniband)
                .filter_map(|(port, ..)| port.trouble()),
        );
        if problems.is_empty() && is_expected {
            problems.push("no RDMA port, so the job cannot use verbs\n  Load the adapter's driver; a guest also needs an SR-IOV virtual function.".into());
        }
        return problems;
    };
    if let Some(best) = best.filter(|&best| rate < best) {
        problems.push(format!(
            "{rate} Gb/s, where other hosts have {best}\n  Check the cable and the switch port."
        ));
    }
    if candidates(hello, plan).any(|(port, _, may_open)| port.is_active() && !may_open) {
        problems
            .push("this user cannot open the adapter\n  Load ib_uverbs, and allow access to /dev/infiniband.".into());
    }
    if hello
        .lock_limit
        .is_some_and(|limit| limit < 2 * LOCKED_BYTES)
    {
        let (least, enough) = (
            text::bytes(LOCKED_BYTES as u64),
            text::bytes(2 * LOCKED_BYTES as u64),
        );
        problems.push(format!("a rank must lock {least} to start, and {enough} for full speed\n  Raise `ulimit -l` (memlock in /etc/security/limits.conf)."));
    }
    problems
}
