//! Every rank joins its own job, or the job fails and says why.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use crate::c::with_prefix;
use crate::harness::{Finished, run};

/// Runs `line` as [`with_prefix`] does, with `$J` as the folder of these tests' programs.
fn with_programs(line: &str) -> Finished {
    with_prefix(&format!("J=$ROOT/tests/joining; {line}"))
}

#[test]
#[ignore = "needs Python, libibverbs-dev, and root or user namespaces"]
fn a_slow_pmi_server_loses_no_request() {
    let on_model = "RMPI_TRANSPORT=verbs XDG_CACHE_HOME=$BIN $ROOT/crates/bench/model/on-model";
    for fabric in ["RMPI_TRANSPORT=tcp", on_model] {
        for arguments in ["", "unreceived"] {
            with_programs(&format!(
                "$P/bin/rmpicc $J/last_message.c && {fabric} python3 $J/slow_pmi.py 4 ./a.out {arguments}"
            ))
            .succeeded();
        }
    }
}

#[test]
#[ignore = "needs a new OpenSSH, which tests/run installs"]
fn an_old_and_a_new_ssh_try_a_dropped_login_again() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let (report, logins) = mpsc::channel();
    std::thread::spawn(move || {
        for mut login in server.incoming().flatten() {
            report.send(()).unwrap();
            // With the client's banner read, the close is a clean one and not a reset.
            assert!(login.read(&mut [0; 256]).unwrap() > 0);
            login.write_all(b"Exceeded MaxStartups\r\n").unwrap();
        }
    });
    for ssh in ["ssh", "$RMPI_TEST_SSH"] {
        run(&format!(
            "rmpirun --rsh \"{ssh} -F none -p {port}\" -H me@127.0.0.1 true"
        ))
        .failed(1, &["Connection closed by"]);
        assert_eq!(logins.try_iter().count(), 6, "{ssh}");
    }
}
