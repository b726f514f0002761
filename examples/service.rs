//! A key-value store on tokio. Each rank serves the keys that fall to it, and has many clients of its own. All of them are
//! tasks that share one communicator, and none holds a thread while it waits.

use std::collections::HashMap;

use rmpi::{Any, Result, SharedComm, Tag};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

const CLIENTS: u32 = 50;
/// A reply's tag is its client's number, from 1.
const REQUESTS: Tag = Tag(0);

#[derive(Serialize, Deserialize)]
struct Swap {
    client: u32,
    key: usize,
    value: String,
}

/// Stores each value, and replies with the key's last one.
async fn serve(comm: SharedComm) -> Result<()> {
    let mut store = HashMap::new();
    loop {
        let (swap, status) = comm.start_recv_value::<Swap>(Any, REQUESTS)?.await?;
        let last = store.insert(swap.key, swap.value);
        // A send goes on when it is dropped.
        drop(comm.start_send_value(status.source, Tag(swap.client), &last)?);
    }
}

async fn swap(comm: &SharedComm, client: u32, key: usize, value: &str) -> Result<Option<String>> {
    let (server, value) = (key % comm.size(), value.into());
    let reply = comm.start_recv_value(server, Tag(client))?;
    comm.start_send_value(server, REQUESTS, &Swap { client, key, value })?
        .await?;
    Ok(reply.await?.0)
}

async fn client(comm: SharedComm, number: u32) -> Result<()> {
    let key = comm.rank() * CLIENTS as usize + number as usize;
    assert_eq!(swap(&comm, number, key, "first").await?, None);
    assert_eq!(
        swap(&comm, number, key, "second").await?.as_deref(),
        Some("first")
    );
    Ok(())
}

fn main() -> anyhow::Result<()> {
    rmpi::run(|world| {
        let comm = world.share()?;
        tokio::runtime::Runtime::new()?.block_on(async {
            let server = tokio::spawn(serve(comm.clone()));
            let mut clients: JoinSet<_> =
                (1..=CLIENTS).map(|it| client(comm.clone(), it)).collect();
            while let Some(outcome) = clients.join_next().await {
                outcome??;
            }
            // Other ranks' clients may still need this server.
            comm.start_barrier()?.await?;
            server.abort();
            if comm.rank() == 0 {
                println!("served {} clients", CLIENTS as usize * comm.size());
            }
            Ok(())
        })
    })
}
