//! Surveys the links between the nodes, and prints them with the faults that it has found.

use std::io::{Write, stderr, stdout};
use std::time::Duration;

use rmpi::{Comm, Error, Result};
use rmpi_survey::{Depth, Link, Survey};

use crate::table::{Format, print_row};

const COLUMNS: [&str; 9] = [
    "from",
    "to",
    "transport",
    "latency_us",
    "gbit_per_s",
    "rated_gbit_per_s",
    "is_slow",
    "was_busy",
    "error",
];

/// Only rank 0 prints, and gets the survey.
pub fn run(world: &Comm, budget: Duration, format: Format) -> Result<Option<Survey>> {
    let survey = rmpi_survey::run(world, Depth::Speed(budget), |progress| {
        if world.rank() == 0 {
            let _ = writeln!(stderr(), "links: {progress}");
        }
    })?;
    if survey.links.is_empty() {
        return Err(Error::other(
            "links needs ranks on two nodes or more\n  Start it with `rmpirun -H a,b rmpi-bench links`.",
        ));
    }
    if world.rank() != 0 {
        return Ok(None);
    }
    match format {
        Format::Text => writeln!(
            stdout(),
            "# links\n{}",
            line(["from", "to", "latency µs", "Gb/s", "rated Gb/s", "over"])
        )?,
        Format::Csv => writeln!(stdout(), "{}", COLUMNS.join(","))?,
        Format::Json => {}
    }
    for link in &survey.links {
        print_row(format, &text(link), link, &COLUMNS)?;
    }
    match format {
        Format::Text => write_findings(&survey, stdout()),
        _ => write_findings(&survey, stderr()),
    }?;
    Ok(Some(survey))
}

fn line([from, to, latency, speed, rated, rest]: [&str; 6]) -> String {
    format!("{from:<16} {to:<16} {latency:>11} {speed:>8} {rated:>11}  {rest}")
}

fn text(link: &Link) -> String {
    let figure = |it: Option<f64>| it.map_or("-".into(), |it| format!("{it:.2}"));
    let mark = match (&link.error, link.is_slow) {
        (Some(_), _) => "  DEAD",
        (None, true) => "  SLOW",
        (None, false) => "",
    };
    line([
        &link.from,
        &link.to,
        &figure(link.latency_us),
        &figure(link.gbit_per_s),
        &link
            .rated_gbit_per_s
            .map_or("-".into(), |it| it.to_string()),
        &format!("{}{mark}", link.transport),
    ])
}

fn write_findings(survey: &Survey, mut out: impl Write) -> std::io::Result<()> {
    for (title, is_link) in [("slow nodes", false), ("other slow links", true)] {
        let those = survey
            .findings
            .iter()
            .filter(|it| it.peer.is_some() == is_link);
        match those.map(|it| it.subject()).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => writeln!(out, "{title}: none")?,
            subjects => writeln!(out, "{title}: {subjects}")?,
        }
    }
    for finding in &survey.findings {
        writeln!(out, "  {}: {}", finding.subject(), finding.description)?;
    }
    if survey.links.iter().any(|link| link.was_busy) {
        writeln!(
            out,
            "Some nodes were busy with other work, so their links count as slow only if they are far slower."
        )?;
    }
    Ok(())
}
