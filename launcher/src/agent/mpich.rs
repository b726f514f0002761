//! Makes a program that was built for MPICH load rmpi's `libmpi.so.12`, through the auditor in `crates/mpich/audit.c`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;

/// Absent unless rmpi was installed with its C libraries.
static AUDITOR: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let launcher = std::env::current_exe().ok()?;
    let auditor = launcher.parent()?.parent()?.join("lib/librmpi_audit.so");
    auditor.is_file().then_some(auditor)
});

/// With an auditor, glibc fixes the size of static thread-local storage early, and then has no room for jemalloc's.
const MORE_STATIC_TLS: &str = "glibc.rtld.optional_static_tls=65536";

/// Whether a program that needs `library` gets rmpi's.
pub fn is_translated(library: &str) -> bool {
    AUDITOR.is_some() && ["libmpi.so.12", "libmpich.so.12"].contains(&library)
}

/// The variables to set. Each is a list, which keeps the entries that `given` has for it.
pub fn variables(given: impl Fn(&str) -> Option<OsString>) -> Vec<(&'static str, OsString)> {
    let Some(auditor) = &*AUDITOR else {
        return Vec::new();
    };
    let prepend = |(name, mut list): (&'static str, OsString)| {
        let given = given(name).unwrap_or_default();
        // Under a nested rmpirun, the entry is there already.
        let own = list.clone();
        for entry in given.as_bytes().split(|&byte| byte == b':') {
            if !entry.is_empty() && entry != own.as_bytes() {
                list.push(":");
                list.push(std::ffi::OsStr::from_bytes(entry));
            }
        }
        (name, list)
    };
    let entries = [
        ("LD_AUDIT", auditor.into()),
        ("GLIBC_TUNABLES", MORE_STATIC_TLS.into()),
    ];
    entries.map(prepend).into()
}
