//! The hints for files, under the standard's names and ROMIO's.

use rmpi_io::Hints;

use super::info::{self, Info};
use crate::call::Mpi;
use crate::failure::Outcome;
use crate::pointer::Pointer;

/// For reading and for writing.
const BUFFERING: [&str; 2] = ["romio_cb_read", "romio_cb_write"];
/// As the length of a long run, these turn collective buffering off and on.
const NEVER: usize = 1;
const ALWAYS: usize = usize::MAX;

/// `hints`, with what the info object says. As the standard has it, a value that makes no sense is passed over.
pub fn read(handle: usize, mut hints: Hints) -> Outcome<Hints> {
    let text = |key| -> Outcome<_> {
        Ok(String::from_utf8(info::hint(handle, key)?.unwrap_or_default()).unwrap_or_default())
    };
    let numbers = [
        ("cb_buffer_size", 10, &mut hints.buffer_bytes),
        ("cb_nodes", 10, &mut hints.aggregators),
        ("file_perm", 8, &mut hints.permissions),
    ];
    for (key, radix, field) in numbers {
        *field = usize::from_str_radix(text(key)?.trim(), radix).unwrap_or(*field);
    }
    for key in ["striping_unit", "cb_block_size"] {
        hints.block_bytes = text(key)?.trim().parse().unwrap_or(hints.block_bytes);
    }
    for (key, field) in BUFFERING.into_iter().zip(&mut hints.long_run_bytes) {
        for key in ["collective_buffering", key] {
            *field = match text(key)?.trim() {
                "false" | "disable" => NEVER,
                "enable" => ALWAYS,
                "true" | "automatic" => 0,
                _ => *field,
            };
        }
    }
    Ok(hints)
}

pub fn file_set_info(mpi: Mpi, file: usize, hints: usize) -> Outcome {
    let file = mpi.file(file)?;
    let hints = mpi.or_refuse(&file.io.group, read(hints, file.io.hints()))?;
    mpi.on_file(|engine| {
        file.io.group.check_same(engine, "hints", 0)?;
        file.io.set_hints(engine, hints)
    })
}

pub fn file_get_info(mpi: Mpi, file: usize, made: Pointer<usize>) -> Outcome {
    let file = mpi.file(file)?;
    let hints = file.io.hints_in_use();
    let mut info = Info::default();
    info.put(
        "filename",
        &file.name[..file.name.len().min(info::MAX_VALUE - 1)],
    );
    info.put("cb_buffer_size", hints.buffer_bytes.to_string());
    info.put("cb_block_size", hints.block_bytes.to_string());
    info.put("cb_nodes", hints.aggregators.to_string());
    info.put(
        "collective_buffering",
        (hints.long_run_bytes != [NEVER; 2]).to_string(),
    );
    for (key, long_run_bytes) in BUFFERING.into_iter().zip(hints.long_run_bytes) {
        let value = match long_run_bytes {
            NEVER => "disable",
            ALWAYS => "enable",
            _ => "automatic",
        };
        info.put(key, value);
    }
    info::register(info, made)
}
