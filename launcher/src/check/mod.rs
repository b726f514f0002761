//! `rmpirun --check`: a table of the hosts, and a remedy for each problem.

mod comparison;
mod messages;
mod ports;
mod table;

use std::io::{self, Write};

use rmpi_control::text;
use rmpi_survey::Survey;
use serde_json::{Value, json};

use self::comparison::Adapters;
pub use self::messages::{RANK_OPTION, rank_main, turn_into_job};
use self::ports::usable_ports;
use self::table::HEADING;
use crate::args::Args;
use crate::job::agents::Agents;
use crate::plan::Plan;
use crate::protocol::Hello;
use crate::{FAILURE, signals};

/// A problem with its remedy, and the host or the link that has it. Without one, it is the whole job's.
type Problem = (String, Option<String>);

struct Report {
    /// The cells of each row, and its host.
    rows: Vec<(Vec<String>, String)>,
    problems: Vec<Problem>,
    uses_verbs: bool,
    /// It is empty unless messages were sent.
    survey: Survey,
}

/// Examines the hosts, and returns the exit status.
pub fn run(plan: &Plan, args: &Args) -> io::Result<u8> {
    let mut agents = Agents::new(plan, args)?;
    if let Some(signal) = agents.start_all(args.max_logins, None)? {
        return Ok(signals::exit_status(signal));
    }
    let mut rows = Vec::new();
    let mut problems = Vec::new();
    let mut hellos = Vec::new();
    for node in &agents.nodes {
        let name = &node.host.name;
        match &node.hello {
            Some(hello) => {
                let cells = table::host_rows(node.host, hello, plan).into_iter();
                rows.extend(cells.map(|cells| (cells, name.clone())));
                hellos.push((name.clone(), Hello::clone(hello)));
            }
            None => {
                rows.push((vec!["FAILED".to_owned()], name.clone()));
                problems.push((node.failure.clone().unwrap_or_default(), Some(name.clone())));
            }
        }
    }
    let hosts: Vec<_> = agents.nodes.iter().map(|node| node.host).collect();
    // The job needs their ports, and under a scheduler their slots.
    drop(agents);

    let nodes = text::distinct(hellos.iter().map(|(_, hello)| &hello.identity)).count();
    let sent = match problems.is_empty() && nodes > 1 {
        true => messages::send(&hosts)?,
        false => Ok(Survey::default()),
    };
    let first_link = sent.as_ref().ok().and_then(|survey| survey.links.first());
    let route = first_link.map(|link| link.transport.as_str());
    let wants_rdma = plan.settings.transports.is_none_or(|it| it.verbs.is_some());
    let has_rdma = hellos
        .iter()
        .any(|(_, hello)| usable_ports(hello, plan, None).next().is_some());
    let uses_verbs = route.map_or(wants_rdma && has_rdma, |route| !route.starts_with("tcp"));
    if wants_rdma {
        problems.extend(rdma_problems(&hellos, plan, route, has_rdma));
    }
    let survey = sent.unwrap_or_else(|failure| {
        // Any other problem is likely to be its cause.
        if problems.is_empty() {
            problems.push((failure, None));
        }
        Survey::default()
    });
    problems.extend(survey.findings.iter().map(|finding| {
        let problem = format!("{}\n  {}", finding.description, messages::REMEDY);
        (problem, Some(finding.subject()))
    }));

    let report = Report {
        rows,
        problems,
        uses_verbs,
        survey,
    };
    match args.json {
        true => writeln!(io::stdout(), "{}", report.json())?,
        false => report.write(io::stdout().lock())?,
    }
    Ok(if report.problems.is_empty() {
        0
    } else {
        FAILURE
    })
}

/// `route` is what the first host's messages went over, as in "verbs on mlx5_0:1".
fn rdma_problems(
    hellos: &[(String, Hello)],
    plan: &Plan,
    route: Option<&str>,
    has_rdma: bool,
) -> Vec<Problem> {
    let mut first_ports = hellos.iter().take(1).flat_map(|(_, hello)| &hello.rdma);
    let used =
        first_ports.find(|it| route.is_some_and(|route| route.ends_with(&format!(" {}", it.port))));
    let fabric = used.map(|it| it.port.fabric());
    let mut problems = Vec::new();
    let mut adapters = Vec::new();
    for (host, hello) in hellos {
        let own = ports::problems(hello, plan, fabric, has_rdma).into_iter();
        problems.extend(own.map(|problem| (problem, Some(host.clone()))));
        adapters.push(Adapters {
            host,
            ports: usable_ports(hello, plan, fabric).collect(),
        });
    }
    let odd = comparison::problems(&adapters).into_iter();
    problems.extend(odd.map(|(problem, host)| (problem, Some(host.into()))));
    problems
}

impl Report {
    /// Alike hosts share a line.
    fn write(&self, mut out: impl Write) -> io::Result<()> {
        let mut table = vec![HEADING.map(String::from).to_vec()];
        for (cells, hosts) in
            text::group(self.rows.iter().map(|(cells, host)| (cells, host.as_str())))
        {
            table.push([vec![text::names(hosts)], cells.clone()].concat());
        }
        writeln!(out, "{}\n", text::table(&table, usize::MAX))?;
        for (problem, hosts) in text::group(
            self.problems
                .iter()
                .map(|(problem, host)| (problem, host.as_deref())),
        ) {
            let hosts = hosts
                .into_iter()
                .map(|host| host.unwrap_or("a job cannot start"));
            writeln!(out, "{}: {problem}", text::names(hosts))?;
        }
        if self.problems.is_empty() {
            let transport = if self.uses_verbs { "verbs" } else { "TCP" };
            writeln!(
                out,
                "No problems. Messages between nodes will use {transport}."
            )?;
            if let [first, ..] = &self.survey.links[..] {
                let links = text::counted(self.survey.links.len() / 2, "link");
                writeln!(
                    out,
                    "They went both ways on {links}, over {}.",
                    first.transport
                )?;
            }
        }
        Ok(())
    }

    fn json(&self) -> Value {
        let row = |(cells, host): &(Vec<String>, String)| -> Value {
            let names = HEADING[1..].iter().map(|title| title.to_lowercase());
            [("host".into(), host)]
                .into_iter()
                .chain(names.zip(cells))
                .map(|(name, cell)| (name, cell.as_str()))
                .collect()
        };
        let problem = |(text, host): &Problem| {
            let (problem, remedy) = text.split_once("\n  ").unzip();
            json!({"where": host, "problem": problem.unwrap_or(text), "remedy": remedy})
        };
        json!({
            "ok": self.problems.is_empty(),
            "transport": if self.uses_verbs { "verbs" } else { "tcp" },
            "ports": self.rows.iter().map(row).collect::<Value>(),
            "links": self.survey.links,
            "problems": self.problems.iter().map(problem).collect::<Value>(),
        })
    }
}
