//! Whether a host has an RDMA port that a job can use.

use rmpi_control::settings::VerbsMode;
use rmpi_control::text;
use rmpi_verbs::ports::{Fabric, LOCKED_BYTES};
use rmpi_verbs::{Probe, Unusable};

use crate::plan::Plan;
use crate::protocol::{Hello, RdmaPort};

/// How much a rank must be able to lock for full speed.
const AMPLE_LOCKED_BYTES: usize = 2 * LOCKED_BYTES;

/// The ports of a host that `--device` allows.
fn allowed_ports<'a>(hello: &'a Hello, plan: &'a Plan) -> impl Iterator<Item = &'a RdmaPort> {
    let choice = plan.settings.device.as_ref();
    hello
        .rdma
        .iter()
        .filter(move |it| it.port.is_allowed(choice))
}

/// Those that have passed the probe. `link` is the kind of fabric that a job takes, if that is known.
pub fn usable_ports<'a>(
    hello: &'a Hello,
    plan: &'a Plan,
    link: Option<Fabric>,
) -> impl Iterator<Item = (&'a RdmaPort, &'a Probe)> {
    allowed_ports(hello, plan)
        .filter(move |it| link.is_none_or(|link| link == it.port.fabric()))
        .filter_map(|it| Some((it, it.probe.as_ref()?.as_ref().ok()?)))
}

/// What keeps a host from using verbs at full speed.
pub fn problems(
    hello: &Hello,
    plan: &Plan,
    link: Option<Fabric>,
    has_any_host_rdma: bool,
) -> Vec<String> {
    let mut problems = Vec::new();
    let has_port = usable_ports(hello, plan, link).next().is_some();
    // A port that fails matters only if no other serves. A container sees adapters that it has no device node for.
    if !has_port {
        let verdicts =
            allowed_ports(hello, plan).filter_map(|it| it.probe.as_ref()?.as_ref().err());
        problems.extend(verdicts.map(|verdict| match verdict {
            Unusable::Broken(problem) => problem.clone(),
            Unusable::Unsupported(reason) => format!(
                "{reason}, so the job cannot use verbs\n  Use another adapter, or pass --transport shm,tcp."
            ),
        }));
        problems.dedup();
        let is_rdma_expected = has_any_host_rdma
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
