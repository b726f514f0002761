//! Prints `mpi.h`, for the installer. With `--manual` it prints the list of functions in `docs/c.md`.

fn main() {
    if std::env::args().any(|argument| argument == "--manual") {
        print!(
            "{}",
            include_str!(concat!(env!("OUT_DIR"), "/functions.md"))
        );
    } else {
        print!("{}", include_str!(concat!(env!("OUT_DIR"), "/mpi.h")));
    }
}
