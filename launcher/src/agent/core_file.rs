//! Says where the kernel has put a rank's core file.

use std::path::Path;

use rmpi_control::system;

/// The file, or how to get it. `program` is the rank's, and `wdir` the directory that it started in.
pub fn describe(pid: u32, program: &Path, wdir: &Path) -> String {
    let setting =
        |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let pattern = setting("core_pattern");
    let pattern = pattern.trim_end();
    if let Some(handler) = pattern.strip_prefix(['|', '@']) {
        let handler = handler.split(' ').next().unwrap_or_default();
        return match handler.contains("systemd") {
            true => format!("For a backtrace, run `coredumpctl debug {pid}` on that host."),
            false => format!("The kernel has handed its core file to {handler}."),
        };
    }
    let mut name = expand(pattern, pid, program);
    if setting("core_uses_pid").trim() == "1" && !pattern.contains("%p") {
        name += &format!(".{pid}");
    }
    let core = wdir.join(name);
    format!(
        "Its core file is {0}. For a backtrace, run there: gdb -batch -ex bt {1} {0}",
        core.display(),
        program.display()
    )
}

/// Fills in what is known of core(5)'s fields. A `*` stands for each of the others.
fn expand(pattern: &str, pid: u32, program: &Path) -> String {
    let mut name = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        if character != '%' {
            name.push(character);
            continue;
        }
        name += &match characters.next() {
            Some('p') => pid.to_string(),
            Some('h') => system::hostname(),
            Some('f') => program
                .file_name()
                .unwrap_or_default()
                .display()
                .to_string(),
            Some('%') => "%".into(),
            _ => "*".into(),
        };
    }
    name
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pattern_becomes_a_name_for_the_shell() {
        assert_eq!(
            super::expand("/cores/%f.%p.%t%%", 42, "/bin/app".as_ref()),
            "/cores/app.42.*%"
        );
    }
}
