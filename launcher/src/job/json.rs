//! `--report` and `--status` under `--json`. Scripts rely on these names, and docs/diagnosis.md lists them.

use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::message::{Summary, Volume};
use rmpi_control::text;
use serde_json::{Value, json};

use super::Rank;

/// The answer to `--status` must fit a socket's buffer.
const MAX_STATES: usize = 200;

pub fn report<'a>(ranks: &[Rank], host_of: &dyn Fn(usize) -> &'a str) -> Value {
    let one = |(index, rank): (usize, &Rank)| {
        json!({
            "rank": index,
            "host": host_of(index),
            "pid": rank.pid,
            "cpus": rank.cpus,
            "data": rank.routes,
            "totals": rank.summary.as_ref().map(totals),
        })
    };
    json!({ "ranks": ranks.iter().enumerate().map(one).collect::<Value>() })
}

fn totals(summary: &Summary) -> Value {
    let volumes = |named: &[(String, Volume)]| -> Value {
        named
            .iter()
            .map(|(name, volume)| (name, json!(volume)))
            .collect()
    };
    json!({
        "elapsed_ns": summary.elapsed_ns,
        "waited_ns": summary.waited_ns,
        "sent": volumes(&summary.sent),
        "one_sided": volumes(&summary.one_sided),
        "files": summary.files.iter().map(|(path, used)| (path, json!(used))).collect::<Value>(),
        "connections": summary.connections,
        "resends": summary.resends,
        "rdma": summary.rdma,
        "waits": summary.sites,
        "peers": summary.peers.iter().map(|(rank, bytes)| json!({"rank": rank, "bytes": bytes})).collect::<Value>(),
        "built_for_mpich": summary.is_translated,
    })
}

pub fn status(program: &str, host: &str, ranks: &[RankState]) -> Value {
    let mut rows = diagnosis::rows(ranks);
    let state = |row: diagnosis::Row| {
        json!({
            "ranks": text::runs(&row.members),
            "count": row.members.len(),
            "hosts": text::names(row.members.iter().map(|&rank| ranks[rank].host)),
            "is_waiting": ranks[row.members[0]].state.is_ok(),
            "activity": row.activity,
            "site": row.site,
        })
    };
    json!({
        "program": program,
        "size": ranks.len(),
        "pid": std::process::id(),
        "host": host,
        "states": rows.by_ref().take(MAX_STATES).map(state).collect::<Value>(),
        "states_left_out": rows.count(),
        "hints": diagnosis::hints(ranks).collect::<Vec<_>>(),
    })
}
